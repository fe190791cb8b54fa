"""Tell whether a repository's router was fitted before prompts were redacted."""

from typing import Any

from mediator_hf.notes import Note

EXPOSED = Note(
    "this router was fitted on prompts with their names and numbers left in, and they can be "
    "recovered from it. Before you publish the model, replace the router: run `mediator refit` "
    "with every expert's prompts. If others can get the fine-tunes, merge again instead, since "
    "compressed deltas show their prompts too.",
    "exposes_prompts",
)


def exposes_prompts(router: dict[str, Any] | None) -> bool:
    """Return whether the router that a config describes was fitted on unredacted prompts."""
    if router is None or router.get("redacted"):
        return False
    # A router that was made from descriptions saw no prompts.
    return "topics" not in router or any(topic["prompts"] for topic in router["topics"])
