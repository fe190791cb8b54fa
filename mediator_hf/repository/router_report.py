"""How well a router did on prompts that it was not fitted on."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from pydantic import BaseModel

from mediator_hf.notes import Note

Z_95 = 1.959964
WARNING_KINDS = ("confusable", "falls_back", "takes_off_topic")
# The shares of prompts gone astray that earn a warning.
CONFUSED_SHARE, LOST_SHARE, TAKEN_SHARE = 0.15, 0.3, 0.25


class Rate(NamedTuple):
    hits: int
    total: int

    @classmethod
    def of(cls, name: str | None, counts: Mapping[str, int]) -> "Rate":
        return cls(counts.get(name or "", 0), sum(counts.values()))

    @property
    def share(self) -> float:
        return self.hits / max(1, self.total)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        total, spread = self.total + Z_95**2, self.hits * (1 - self.share) + Z_95**2 / 4
        middle, reach = (self.hits + Z_95**2 / 2) / total, Z_95 * math.sqrt(spread) / total
        return max(0.0, middle - reach), min(1.0, middle + reach)

    def __str__(self) -> str:
        if not self.total:
            return "not measured"
        low, high = self.interval
        return f"{self.share:.0%} ({100 * low:.0f} to {100 * high:.0f}) of {self.total}"


class EncoderReport(BaseModel):
    """`source` is a Hub id, never a local path."""

    source: str | None = None
    license: str | None = None
    bytes: int = 0


class RouterReport(BaseModel):
    """`confusion[expert][chosen]` counts where that expert's held-out prompts went.

    `off_topic` counts where prompts that were written for no expert went; the right place for them
    is the `fallback`. `examples` are public prompts that reach each expert.
    """

    kind: str
    bytes: int
    confusion: dict[str, dict[str, int]]
    encoder: EncoderReport | None = None
    fallback: str | None = None
    off_topic: dict[str, int] = {}
    off_topic_source: str | None = None
    examples: dict[str, str] = {}

    @property
    def accuracy(self) -> float | None:
        """None if no expert had prompts to hold out."""
        right = sum(row.get(name, 0) for name, row in self.confusion.items())
        total = sum(sum(row.values()) for row in self.confusion.values())
        return right / total if total else None

    def held_out(self, name: str) -> Rate:
        return Rate.of(name, self.confusion.get(name, {}))

    def taken(self, name: str | None) -> Rate:
        """Of the off-topic prompts."""
        return Rate.of(name, self.off_topic)

    def warnings(self) -> list[Note]:
        return [*self._confusable(), *self._astray()]

    def _confusable(self) -> Iterator[Note]:
        chosen = (name for row in self.confusion.values() for name in row)
        experts = [name for name in dict.fromkeys([*self.confusion, *chosen]) if name != "base"]
        for pair in combinations(experts, 2):
            moves = [
                (Rate.of(to, self.confusion.get(of, {})), of, to) for of, to in (pair, pair[::-1])
            ]
            rate, source, target = max(moves, key=lambda move: move[0].share)
            if rate.share >= CONFUSED_SHARE and rate.hits > 1:
                yield Note(
                    f"the prompts of {pair[0]} and {pair[1]} are hard to tell apart: "
                    f"{rate.share:.0%} of {source}'s go to {target}. If their subjects differ, add "
                    "prompts that show how, and run `mediator refit`. If people ask both the same "
                    "things, give each its own system prompt, or choose with route=.",
                    "confusable",
                    pair,
                )

    def _astray(self) -> Iterator[Note]:
        for name, row in self.confusion.items():
            lost = Rate.of("base", row)
            if lost.share >= LOST_SHARE and lost.hits > 1:
                yield Note(
                    f"{lost.share:.0%} of {name}'s held-out prompts fall back. Give `mediator "
                    f"refit` more of its prompts and a --describe line, or make it the --fallback.",
                    "falls_back",
                    [name],
                )
        for name in self.off_topic:
            if name != self.fallback and (share := self.taken(name).share) >= TAKEN_SHARE:
                yield Note(
                    f"{name} takes {share:.0%} of the {self.off_topic_source}. Give `mediator "
                    "refit` more prompts that belong to no expert, as --prompts base=FILE.",
                    "takes_off_topic",
                    [name],
                )
