"""The verbs that make or change a merge."""
