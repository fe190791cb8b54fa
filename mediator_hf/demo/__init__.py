"""`mediator demo` fine-tunes three small experts, merges them, and shows what the merge does."""
