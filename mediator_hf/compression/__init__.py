"""Calibrate, encode and plan the deltas of the auto recipe.

`compressor.py` runs the steps. `calibration/` measures what an error in each tensor costs,
`encoders/` price the ways to store each delta, and `planning/` chooses among them. Here an expert
is any model that a route can name, which includes the base when it is the fallback.
"""
