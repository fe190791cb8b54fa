"""Decide which deltas get which share of the byte budget."""
