"""One file a verb: a docstring (its help), `add_arguments(parser)` and `run(arguments)`.

Every verb is imported to show `--help`, so each imports torch and the like inside `run`.
"""
