"""The HTTP side of the server: OpenAI's requests and replies."""
