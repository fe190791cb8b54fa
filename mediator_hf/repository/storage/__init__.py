"""Writes, reads and verifies the files of a repository."""
