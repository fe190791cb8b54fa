"""Runs an export inside stock vLLM, as an endpoint plugin."""
