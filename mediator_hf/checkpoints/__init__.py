"""Reading models and adapters, and checking that they can be merged."""

from .architecture import skeleton
from .checkpoint import Checkpoint
from .pool import Pool, open_pool
from .surveying import Survey, survey

__all__ = ["Checkpoint", "Pool", "Survey", "open_pool", "skeleton", "survey"]
