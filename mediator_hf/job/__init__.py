"""A job holds what one merge works with: its prompts, batches, processes and finished work."""
