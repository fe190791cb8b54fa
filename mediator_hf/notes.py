"""The notes and warnings of a report."""

from collections.abc import Iterable
from typing import Self

UNKNOWN_KIND = "unknown"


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
