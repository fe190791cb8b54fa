"""Swap well-known places for one another, so that a prompt still shows that it names a place."""

import random
from functools import cache

import regex

from .languages import read_text

# Each word of a place is replaced by a mark, which maps to the list of its kind. A mark has a
# digit, so it counts as a hidden word, and no typed word that is kept can look like one.
KINDS = {"0town": "towns.txt", "0land": "lands.txt"}
_MARKS = regex.compile(rf"({'|'.join(KINDS)})(?: \1)*")


@cache
def places(mark: str) -> list[str]:
    return [place.strip() for place in read_text(KINDS[mark]).split(",")]


@cache
def place_marks() -> dict[str, str]:
    """Return the mark of each known place, by its name in lower case."""
    return {place.lower(): mark for mark in KINDS for place in places(mark)}


def with_random_places(redacted: str) -> str:
    """Put a place of its kind in each mark's stead, drawn by the redacted text alone."""
    draw = random.Random(redacted.encode(errors="replace"))
    return _MARKS.sub(lambda marks: draw.choice(places(marks[1])), redacted)


def with_other_places(text: str, draw: random.Random) -> str:
    """Put another place of its kind in the stead of each that `with_random_places` could write."""
    names = [place for mark in KINDS for place in places(mark)]

    def other(found: regex.Match[str]) -> str:
        return draw.choice(places(place_marks()[found[0].lower()]))

    return regex.sub(r"(?<!\p{Latin})\L<names>(?!\p{Latin})", other, text, names=names)
