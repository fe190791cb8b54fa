"""Name the files that hold a router.

A large router keeps its topics in pages, each in a file, so that a new expert rewrites only one.
"""

from collections.abc import Mapping
from typing import Any

ROUTER_SHARD = "router.safetensors"
ROUTER_PAGES = "router-?????.safetensors"
PAGE_TOPICS = 64


def later_pages(settings: Mapping[str, Any]) -> range:
    """Return the numbers of a router's pages after page 0, which is part of the router itself."""
    topics = len(settings["topics"]) if settings["kind"] == "trained" else 0
    return range(1, -(-topics // PAGE_TOPICS))


def router_file(key: str) -> str:
    """Return the name of the file that holds a key of the router's state_dict()."""
    first, *rest = key.split(".")
    return f"router-{int(rest[0]):05}.safetensors" if first == "pages" else ROUTER_SHARD


def router_files(settings: Mapping[str, Any] | None) -> list[str]:
    """Return the names of all the files of a config's `router`."""
    if settings is None:
        return []
    return [ROUTER_SHARD, *(router_file(f"pages.{number}") for number in later_pages(settings))]
