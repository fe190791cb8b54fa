"""Learn about an architecture from its config and its stock class."""
