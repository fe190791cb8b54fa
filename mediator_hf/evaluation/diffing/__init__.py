"""Compare what two versions of a merge do with the same prompts.

`diff.py` runs the comparison, one `Version` at a time. `changes.py` defines its results, which
`tables.py` prints, and `options.py` checks its options.
"""
