"""The code that ships in every merged repository. It imports only torch, transformers and itself."""
