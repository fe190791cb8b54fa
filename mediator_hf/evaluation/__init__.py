"""Score models on tasks, and compare recipes."""
