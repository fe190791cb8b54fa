"""Reads the inputs' tokenizers, and joins them into one."""
