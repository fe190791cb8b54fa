"""Name the base, and keep a message short however many names it is about."""

from collections.abc import Iterable

# This is the base model as an expert, and the topic of the prompts that are for no expert.
BASE_NAME = "base"
# A message that says what may be chosen lists this many experts.
LISTED_NAMES = 20


def some(names: Iterable[str], limit: int = 4) -> str:
    """Join the first few names for a message, with a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
