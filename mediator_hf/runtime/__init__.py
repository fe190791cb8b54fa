"""The code shipped in every merged repository. It imports only torch, transformers and itself."""
