"""Mediator's own recipes, one file each. `recipe_table.py` lists them."""
