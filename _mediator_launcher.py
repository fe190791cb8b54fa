"""The `mediator` script. While this module is loaded, the package defers importing torch."""

from mediator_hf.cli import script as main

__all__ = ["main"]
