"""Read the inputs' tokenizers, and join them into one."""
