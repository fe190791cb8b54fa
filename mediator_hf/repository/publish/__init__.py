"""Publishes a repository on the Hub, and refreshes the code that it ships."""
