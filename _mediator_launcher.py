"""The `mediator` script. While this module is loaded, the package does not import torch up front."""

from mediator_hf.cli import main

__all__ = ["main"]
