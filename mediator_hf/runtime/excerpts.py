"""Choose the excerpts that the router of format 2 reads of a turn."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .client_signals import WINDOW, both_ends
from .spelling import with_repairs

# This many sentences at each end of a turn are read alone.
SENTENCES = 2
SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|\n|(?<=[。？！])(?=.)")  # noqa: RUF001


class Excerpt(NamedTuple):
    """An excerpt stands for the `whole` turn, or is a sentence that may be on a line `apart`."""

    text: str
    whole: bool = False
    apart: bool = False


def excerpts(text: str) -> list[Excerpt]:
    """Return both ends together, and then the first and last sentences, where requests stand."""
    whole, reach = both_ends(text), min(WINDOW, len(text) // 2)
    found = {whole: Excerpt(whole, whole=True)}
    head, tail = text[:WINDOW], text[-WINDOW:]
    first_line = head.split("\n")[0] if "\n" in head[:reach] else ""
    last_line = tail.split("\n")[-1] if "\n" in tail[len(tail) - reach :] else ""
    for end, step, line in ((head, 1, first_line), (tail, -1, last_line)):
        sentences = [sentence for sentence in SENTENCE_END.split(end) if sentence.strip()]
        for sentence in sentences[::step][:SENTENCES]:
            excerpt = Excerpt(both_ends(sentence), apart=sentence in line)
            found.setdefault(excerpt.text, excerpt)
    return list(found.values())


def with_repaired_copies(typed: list[Excerpt], words: Mapping[str, int]) -> list[Excerpt]:
    """Add a repaired copy of each excerpt that has an unknown word."""
    copies = (excerpt._replace(text=with_repairs(excerpt.text, words)) for excerpt in typed)
    return typed + [copy for copy, excerpt in zip(copies, typed, strict=True) if copy != excerpt]
