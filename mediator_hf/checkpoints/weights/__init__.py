"""Read the tensors of a full checkpoint, and compare them with those of another."""
