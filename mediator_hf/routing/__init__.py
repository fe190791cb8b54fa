"""Fits and edits routers."""
