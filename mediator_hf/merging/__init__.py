"""These modules hold the verbs that make or change a merge, and the checks that they share."""
