"""This has moved to routed_layers.py."""
