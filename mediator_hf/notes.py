"""Define a report's notes, and make the inputs' text safe to show in them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

UNKNOWN_KIND = "unknown"
MOST_LINES = 20
DIRECTION_CONTROLS = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


def _is_control(character: str) -> bool:
    """Return whether a terminal obeys the character, or reverses the text that follows it."""
    reverses = unicodedata.bidirectional(character) in DIRECTION_CONTROLS
    return reverses or unicodedata.category(character) in ("Cc", "Cs")


def printable(text: str) -> str:
    """Return the text with spaces for its control characters, other than line breaks."""
    return "".join(" " if letter != "\n" and _is_control(letter) else letter for letter in text)


def one_line(text: str, length: int | None = None) -> str:
    """Return the text as one printable line, cut to `length` characters if that is given."""
    text = " ".join(printable(text).split())
    return text if length is None or len(text) <= length else f"{text[: length - 3]}..."


def natural_order(name: str) -> str:
    """Return a key that sorts checkpoint-90 before checkpoint-100."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def first_lines(lines: Sequence[str], limit: int = MOST_LINES) -> list[str]:
    """Return the first of many lines, and then one that counts the rest."""
    if len(lines) <= limit + 1:
        return list(lines)
    return [*lines[:limit], f"and {len(lines) - limit:,} more"]


@dataclass(frozen=True)
class Note:
    """A sentence for people, with its `kind` and the `experts` that it depends on for programs.

    A note is dropped when one of its experts is removed. The report that holds a note decides
    whether it `is_warning`.
    """

    text: str
    kind: str = UNKNOWN_KIND
    experts: Sequence[str] = ()
    is_warning: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        # As a tuple, the names compare equal however they were given.
        object.__setattr__(self, "experts", tuple(self.experts))

    def __str__(self) -> str:
        return self.text
