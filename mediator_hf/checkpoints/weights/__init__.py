"""Reads the tensors of a full checkpoint, and compares them with those of another."""
