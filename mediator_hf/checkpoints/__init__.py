"""Reading models and adapters, and checking that they can be merged."""

from .checkpoint import Checkpoint, Origin
from .metadata import InputMetadata, read_metadata
from .model.architecture import meta_model
from .pool import Pool, open_pool

__all__ = [
    "Checkpoint",
    "InputMetadata",
    "Origin",
    "Pool",
    "meta_model",
    "open_pool",
    "read_metadata",
]
