"""Scores models on tasks, and compares recipes."""
