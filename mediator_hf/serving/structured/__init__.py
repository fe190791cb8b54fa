"""Hold an answer to a JSON schema, or to calls of tools.

A request asks for a `form`. `grammar` compiles that for llguidance, whose masks an engine applies
at each token, and `parsing` splits what was written into reasoning, content and calls.
"""
