"""Calibrates, encodes and plans the deltas of the auto recipe."""
