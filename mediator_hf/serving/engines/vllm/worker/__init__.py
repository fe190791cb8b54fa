"""Add packed deltas inside the workers of stock vLLM.

`entry` is the class that `--worker-cls` names. Once the centre has loaded, `placement` finds each
tensor in vLLM's model, `sites` hooks those modules, and `manager` follows each step's routes. Only
`entry` and `placement` import vLLM.
"""
