"""Run an export inside stock vLLM.

`launch` starts vLLM, whose API server loads `plugin`. That puts our application in front of
`engine`, which gives each request a `tickets.Ticket`. `worker/` adds the deltas that it names.
"""
