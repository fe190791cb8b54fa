"""Each file here is a verb, with its help as docstring, `add_arguments` and `run`.

Every verb is imported to show `--help`, so each imports torch and the like inside `run`.
"""
