"""Runs an export in a llama-server of its own."""
