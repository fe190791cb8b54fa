"""Fit routers to the experts' prompts, measure them, and edit them. runtime/ only runs them."""
