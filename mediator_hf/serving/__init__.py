"""Serves a merged model over HTTP."""
