"""Makes the Auto classes load the baselines that have code of their own."""
