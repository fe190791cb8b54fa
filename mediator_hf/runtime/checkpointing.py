"""This has moved to route_context.py."""

from .route_context import route_checkpoints

__all__ = ["route_checkpoints"]
