"""Finds the content of a prompt inside its padding, chat template and wrapper, from ids alone."""

from collections.abc import Sequence
from typing import TypedDict


class Frame(TypedDict):
    """The token runs that may come just before a user's words, and just after them."""

    openings: list[list[int]]
    closings: list[list[int]]


def occurrences(tokens: list[int], run: list[int]) -> list[int]:
    return [
        start
        for start, token in enumerate(tokens)
        if token == run[0] and tokens[start : start + len(run)] == run
    ]


def inside(tokens: list[int], frame: Frame) -> list[int]:
    """What follows the last opening, up to the next closing."""
    ends = [start + len(run) for run in frame["openings"] for start in occurrences(tokens, run)]
    tail = tokens[max(ends, default=0) :]
    closings = [start for run in frame["closings"] for start in occurrences(tail, run)]
    # With no opening to mark the last turn, only the last closing is sure to follow it.
    stop = min(closings, default=None) if ends else max(closings, default=None)
    return tail[:stop]


def content(tokens: list[int], frames: Sequence[Frame], padding: Sequence[int]) -> list[int]:
    """Strip the frames, outermost first, and any padding left at either end."""
    for frame in frames:
        tokens = inside(tokens, frame)
    kept = [index for index, token in enumerate(tokens) if token not in padding]
    return tokens[kept[0] : kept[-1] + 1] if kept else []
