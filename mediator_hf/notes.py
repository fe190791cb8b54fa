"""The notes and warnings of a report."""

import unicodedata
from collections.abc import Iterable
from typing import Self

UNKNOWN_KIND = "unknown"


def one_line(text: str, length: int | None = None) -> str:
    """Safe for a terminal, which would obey control characters."""
    shown = (" " if unicodedata.category(own) in ("Cc", "Cs") else own for own in text)
    text = " ".join("".join(shown).split())
    return text if length is None or len(text) <= length else f"{text[: length - 3]}..."


class Note(str):
    """A sentence for people, with its `kind` and the `experts` that it depends on for programs.

    A note is dropped when one of its experts is removed.
    """

    kind: str
    experts: tuple[str, ...]

    def __new__(cls, text: str, kind: str = UNKNOWN_KIND, experts: Iterable[str] = ()) -> Self:
        note = super().__new__(cls, text)
        note.kind, note.experts = kind, tuple(experts)
        return note
