"""Publish a repository on the Hub, and refresh the code that it ships."""
