"""Record how well a router did on prompts that it was not fitted on."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.wording import some

Z_95 = 1.959964
# These routers take descriptions, and learn what belongs to no expert.
TOPIC_KINDS = ("trained", "topic")
# These fields of a report have figures for each expert, which take its prompts to measure.
BY_EXPERT = ("confusion", "wrapped", "reworded", "system_reliance")
WARNING_KINDS = (
    "confusable",
    "falls_back",
    "takes_off_topic",
    "needs_system",
    "missed_corrections",
)
# A warning is given if these shares of prompts go astray.
CONFUSED_SHARE, LOST_SHARE, TAKEN_SHARE = 0.15, 0.3, 0.25
NAMED_PLACES = 10

Asked = Literal["bare", "wrapped", "reworded"]


class Rate(NamedTuple):
    """A count of `hits` among `total` prompts, which prints with its interval."""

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
        """The 95% Wilson interval of the share."""
        total, spread = self.total + Z_95**2, self.hits * (1 - self.share) + Z_95**2 / 4
        middle, reach = (self.hits + Z_95**2 / 2) / total, Z_95 * math.sqrt(spread) / total
        # At 0 and 100%, rounding could leave the share just outside.
        return max(0.0, min(self.share, middle - reach)), min(1.0, max(self.share, middle + reach))

    def __str__(self) -> str:
        if not self.total:
            return "not measured"
        low, high = self.interval
        return f"{self.share:.0%} ({100 * low:.0f} to {100 * high:.0f}) of {self.total}"


class EncoderReport(BaseModel):
    """The sentence encoder that a router reads with. `source` is a Hub id, never a local path.

    So is that of its `companion`, if it has one. The `bytes` count both.
    """

    source: str | None = None
    companion: str | None = None
    license: str | None = None
    bytes: int = 0


class SystemReliance(BaseModel):
    """Where an expert's prompts go without its system prompt, and everyday ones go with it."""

    held_out_without: dict[str, int]
    off_topic_with: dict[str, int]


class CorrectionsReport(BaseModel):
    """What the corrections that were `given` to the last edit changed.

    `missed_before` of them went astray before it, and those at the places in `missed` still do. Of
    the stored `groups` of earlier prompts, `groups_moved` now have another leader.
    """

    given: int
    missed_before: int
    missed: list[str]
    groups: int
    groups_moved: int
    off_topic_before: dict[str, int]


class RouterReport(BaseModel):
    """A router's size, and where prompts went when it was tried.

    `confusion[expert][chosen]` counts where that expert's held-out prompts went. `wrapped` counts
    the same inside applications' wrappers, and `reworded` in other words.
    `off_topic` counts where everyday prompts, written for no expert, went; the right place for them
    is the `fallback`. `base_prompts` counts the same for the held-out prompts that were given for
    the base. `examples` are public prompts that reach each expert. `alike` are the pairs of experts
    that lie close together in the router. `everyday_losses` are the losses on everyday chats by
    which the fallback was chosen. `corrections` counts those that the router holds for each expert.
    """

    kind: str
    bytes: int
    confusion: dict[str, dict[str, int]]
    wrapped: dict[str, dict[str, int]] = {}
    reworded: dict[str, dict[str, int]] = {}
    encoder: EncoderReport | None = None
    fallback: str | None = None
    everyday_losses: dict[str, float] = {}
    off_topic: dict[str, int] = {}
    base_prompts: dict[str, int] = {}
    system_reliance: dict[str, SystemReliance] = {}
    examples: dict[str, str] = {}
    alike: list[tuple[str, str]] = []
    corrections: dict[str, int] = {}
    corrected: CorrectionsReport | None = None

    @property
    def accuracy(self) -> float | None:
        """The share of held-out prompts that reach their expert, or None if there were none."""
        rate = self.held_out()
        return rate.share if rate.total else None

    def held_out(self, name: str | None = None, asked: Asked = "bare") -> Rate:
        """Return the rate at which an expert's held-out prompts reach it, or those of all experts.

        They are `asked` "bare", as they were typed, or else "wrapped" or "reworded".
        """
        counts = {"bare": self.confusion, "wrapped": self.wrapped, "reworded": self.reworded}[asked]
        rates = [Rate.of(key, counts.get(key, {})) for key in (counts if name is None else [name])]
        return Rate(sum(rate.hits for rate in rates), sum(rate.total for rate in rates))

    def strays(self, name: str) -> list[str]:
        """Return where else an expert's held-out prompts went, with counts, the commonest first."""
        counts = Counter(self.confusion.get(name, {})).most_common()
        return [f"{chosen}: {count}" for chosen, count in counts if count and chosen != name]

    @property
    def three_rates(self) -> str:
        """A sentence on how often held-out prompts arrive, by how they are asked."""
        return (
            f"Held-out prompts that reach their expert: {self.held_out()} as typed, "
            f"{self.held_out(asked='wrapped')} inside an application's wrapper, and "
            f"{self.held_out(asked='reworded')} in other words."
        )

    @property
    def what_changed(self) -> str | None:
        """Sentences on what the last edit's corrections did, if it had any."""
        if (edit := self.corrected) is None:
            return None
        right = f"{edit.given - len(edit.missed)} of {edit.given} corrections reach their expert"
        before = Rate.of(self.fallback, edit.off_topic_before)
        return (
            f"{right}, where {edit.given - edit.missed_before} did before. {edit.groups_moved} of "
            f"the {edit.groups} stored groups of earlier prompts changed expert. "
            f"{self.taken(self.fallback).share:.0%} of everyday prompts fall back, where "
            f"{before.share:.0%} did."
        )

    def taken(self, name: str | None) -> Rate:
        """Return the rate at which everyday prompts go to `name`."""
        return Rate.of(name, self.off_topic)

    @property
    def base_rate(self) -> Rate:
        return Rate.of(self.fallback, self.base_prompts)

    def warnings(self) -> list[Note]:
        return [
            *self._confusable(),
            *self._alike(),
            *self._falling_back(),
            *self._taking_off_topic(),
            *self._needing_system(),
            *self._missed_corrections(),
        ]

    def _missed_corrections(self) -> Iterator[Note]:
        if missed := self.corrected.missed if self.corrected else []:
            yield Note(
                f"these corrections still go elsewhere: {some(missed, NAMED_PLACES)}. "
                "The router learns nothing from names, numbers and uncommon words, and a known "
                "system prompt outranks a request. `mediator route --file` shows what it reads.",
                "missed_corrections",
            )

    @property
    def _without_prompts(self) -> set[str]:
        """A prompt that goes to one of these has fallen back."""
        return {BASE_NAME, self.fallback or BASE_NAME} - self.confusion.keys()

    def _confusable(self) -> Iterator[Note]:
        chosen = (name for row in self.confusion.values() for name in row)
        places = {name: at for at, name in enumerate(dict.fromkeys([*self.confusion, *chosen]))}
        names, unasked = list(places), self._without_prompts
        met = {
            tuple(sorted((places[source], places[target])))
            for source, row in self.confusion.items()
            for target in row.keys() - unasked - {source}
        }
        for pair in ((names[first], names[second]) for first, second in sorted(met)):
            moves = [
                (Rate.of(target, self.confusion.get(source, {})), source, target)
                for source, target in (pair, pair[::-1])
            ]
            rate, source, target = max(moves, key=lambda move: move[0].share)
            if rate.share >= CONFUSED_SHARE and rate.hits > 1:
                yield _confusable(pair, f"{rate.share:.0%} of {source}'s go to {target}")

    def _alike(self) -> Iterator[Note]:
        """Warn of experts that lie close together, unless held-out prompts say more."""
        counted = {frozenset(note.experts) for note in self._confusable()}
        for pair in self.alike:
            if frozenset(pair) not in counted and not {*pair} <= self.confusion.keys():
                yield _confusable(pair, "what the router knows of them is nearly the same")

    def _falling_back(self) -> Iterator[Note]:
        fallbacks = self._without_prompts
        for name, row in self.confusion.items():
            fell_back = sum(row.get(fallback, 0) for fallback in fallbacks)
            lost = Rate(fell_back, sum(row.values()))
            if lost.share >= LOST_SHARE and lost.hits > 1:
                more = " and a --describe line" if self.kind in TOPIC_KINDS else ""
                yield Note(
                    f"{lost.share:.0%} of {name}'s held-out prompts fall back. Give `mediator "
                    f"refit` more of its prompts{more}, or merge again with --fallback {name}.",
                    "falls_back",
                    [name],
                )

    def _needing_system(self) -> Iterator[Note]:
        # If every expert has a system prompt, choosing the expert is what they are for.
        all_have_one = (
            self.confusion.keys() <= self.system_reliance.keys() and len(self.confusion) > 1
        )
        for name, reliance in self.system_reliance.items():
            without = Rate.of(name, reliance.held_out_without)
            taken = Rate.of(name, reliance.off_topic_with)
            findings = []
            if without.total and self.held_out(name).share - without.share >= CONFUSED_SHARE:
                findings.append(f"only {without.share:.0%} of its prompts reach it without that")
            if name != self.fallback and not all_have_one and taken.share >= TAKEN_SHARE:
                findings.append(f"it takes {taken.share:.0%} of everyday prompts that have it")
            if findings:
                yield Note(
                    f"{name} is recognised by its system prompt or wrapper: "
                    f"{', and '.join(findings)}. Send that with prompts for {name} and with no "
                    "others, or give `mediator refit` prompts without it.",
                    "needs_system",
                    [name],
                )

    def _taking_off_topic(self) -> Iterator[Note]:
        experts = [name for name in self.off_topic if name != self.fallback]
        takers = [name for name in experts if self.taken(name).share >= TAKEN_SHARE]
        if not takers:
            return
        if self.kind not in TOPIC_KINDS:
            yield Note(
                f"only {self.taken(self.fallback).share:.0%} of the everyday prompts fall "
                "back, since this router learns only the experts' prompts. The auto recipe's "
                "router also learns what belongs to none of them.",
                "takes_off_topic",
            )
            return
        for name in takers:
            yield Note(
                f"{name} takes {self.taken(name).share:.0%} of the everyday prompts. Give "
                "`mediator refit` prompts that belong to no expert, as --prompts base=FILE. If it "
                f"is meant to answer them, merge again with --fallback {name}.",
                "takes_off_topic",
                [name],
            )


def _confusable(pair: tuple[str, str], evidence: str) -> Note:
    return Note(
        f"the prompts of {pair[0]} and {pair[1]} are hard to tell apart: {evidence}. If their "
        "subjects differ, give `mediator refit` prompts that show how. If people ask both the same "
        "things, give each one's prompts a system prompt of its own, or choose with route=.",
        "confusable",
        pair,
    )
