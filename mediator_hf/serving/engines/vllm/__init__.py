"""Run an export inside stock vLLM, as an endpoint plugin.

`launch` starts vLLM, which loads `plugin`. That puts our application in front of `engine`.
"""
