"""The old name of resume_cache.py, until its users have moved."""

from .resume_cache import ResumeCache as Pieces
from .resume_cache import save

__all__ = ["Pieces", "save"]
