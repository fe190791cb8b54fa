"""Describe a merge in its report, its card and its licence files."""
