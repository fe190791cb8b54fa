"""The verbs that change a merge: add, remove and refit."""
