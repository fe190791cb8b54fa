"""The code shipped in every merged repository. It needs only torch and transformers installed."""
