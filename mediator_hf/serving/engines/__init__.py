"""An engine writes the tokens of an answer. `engine.Engine` is the interface that all three
have."""
