"""Define a report's notes, and make the inputs' text safe to show in them."""

import unicodedata
from collections.abc import Iterable
from typing import Self

UNKNOWN_KIND = "unknown"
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


class Note(str):
    """A sentence for people, with its `kind` and the `experts` that it depends on for programs.

    A note is dropped when one of its experts is removed.
    """

    text = property(str)
    is_warning = False
    kind: str
    experts: tuple[str, ...]

    def __new__(cls, text: str, kind: str = UNKNOWN_KIND, experts: Iterable[str] = ()) -> Self:
        note = super().__new__(cls, text)
        note.kind, note.experts = kind, tuple(experts)
        return note
