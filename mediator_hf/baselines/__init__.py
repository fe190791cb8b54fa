"""These are the methods that Mediator is compared with. Each is a `Recipe` in a file named after
it, and `recipe_table` lists them."""
