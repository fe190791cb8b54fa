"""Read the rows of a task, mark answers to them, and give scores their intervals."""
