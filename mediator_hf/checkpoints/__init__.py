"""Reading models and adapters, and checking that they can be merged."""

from .architecture import meta_model
from .checkpoint import Checkpoint, Origin
from .metadata import InputMetadata, read_metadata
from .pool import Pool, open_pool

# Among a pool's notes, these kinds mean that an expert may not answer as it does alone.
WARNING_KINDS = ("uncertain_parent", "changed_tower", "generation_settings", "added_words")

__all__ = [
    "WARNING_KINDS",
    "Checkpoint",
    "InputMetadata",
    "Origin",
    "Pool",
    "meta_model",
    "open_pool",
    "read_metadata",
]
