"""Each of Mediator's recipes has a file here, and a row in `recipe_table.py`."""
