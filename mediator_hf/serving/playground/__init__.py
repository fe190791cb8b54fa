"""Serve the playground, which is a page at `/` for trying the router."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.routing import BaseRoute

from mediator_hf.serving.version import Served


def routes(served: Callable[[Request], Served]) -> list[BaseRoute]:
    """Return the playground's paths. `served` describes the merge as a request's key may see it."""
    return []
