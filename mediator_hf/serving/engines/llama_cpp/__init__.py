"""Run an export in a llama-server that only this server talks to."""
