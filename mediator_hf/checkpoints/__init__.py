"""Read models and adapters, and check that they can be merged.

`read_metadata` runs every check that needs no weights. `open_pool` then fetches the weights and
returns a `Pool`, whose `Checkpoint`s all use one set of tensor names and token ids.
"""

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
