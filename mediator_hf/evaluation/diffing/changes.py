"""Define what two versions of a merge did with each row, and the ways in which that differs."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from functools import cached_property

from mediator_hf.repository.report.router_report import Rate

from .options import KINDS, Kind, Limited, allowed_rows

# Every refit shifts a blend a little, so a smaller change of a weight is not reported.
NOTABLE_WEIGHT = 0.1


@dataclass(frozen=True)
class Outcome:
    """This is what one version did with a row.

    Attributes:
        topic: What the router chose. It is an expert's name, or that of a tuned topic.
        lead: The lead expert, which differs from the topic only under a tuned mix.
        weights: The experts whose coefficients are not 0. Those that differ by layer are averaged.
        confidence: The router's probability of the topic.
        read: The words that the router took as the request.
        right: Whether the topic is the one that the row's label asks for, or None without a label.
        answer: The greedy answer. It is None if only routes were compared, or if both versions
            would compute the very same thing.
    """

    topic: str
    lead: str
    weights: dict[str, float]
    confidence: float
    read: str
    right: bool | None = None
    answer: str | None = None


@dataclass(frozen=True)
class RowDiff:
    """This is one row under both versions.

    Attributes:
        place: Where it was read, such as "traffic.jsonl, line 7".
        expert: Its label, if it has one.
        kind: The group of rows that it belongs to, if it has one.
    """

    place: str
    expert: str | None
    kind: str | None
    old: Outcome
    new: Outcome

    @cached_property
    def changes(self) -> list[Kind]:
        """The ways in which the row changed, in the order of `KINDS`."""
        old, new = self.old, self.new
        shift = max(
            (
                abs(old.weights.get(name, 0.0) - new.weights.get(name, 0.0))
                for name in old.weights | new.weights
            ),
            default=0.0,
        )
        is_other_mix = old.lead != new.lead or shift >= NOTABLE_WEIGHT
        found = {
            "broken": old.right and not new.right,
            "fixed": new.right and not old.right,
            "moved": old.topic != new.topic,
            "reweighted": old.topic == new.topic and is_other_mix,
            "answer": old.answer != new.answer,
        }
        return [kind for kind in KINDS if found[kind]]


@dataclass(frozen=True)
class ModelChanges:
    """This says how the new version is built differently, whatever the prompts are.

    Attributes:
        added: The experts that only the new version has.
        removed: The experts that only the old one has.
        replaced: The experts whose deltas, prompt form or settings differ.
        mixes: The topics whose tuned mix is new, different or gone.
        router: Whether the router, its settings or its fallback differ.
        centre: Whether the shared model's files or config differ, or its tokenizer's vocabulary.
    """

    added: list[str]
    removed: list[str]
    replaced: list[str]
    mixes: list[str]
    router: bool
    centre: bool


@dataclass(frozen=True)
class Diff:
    """These are all the `rows` under the versions `old` and `new`, in the order of their file.

    `max_new_tokens` is the length to which answers were compared, or None if they were not.
    `fail_on` holds the limits that were given.
    """

    old: str
    new: str
    model: ModelChanges
    rows: list[RowDiff]
    max_new_tokens: int | None
    fail_on: dict[Limited, str]

    def changed(self, kind: Kind | None = None) -> list[RowDiff]:
        """Return the rows that changed in this way, or in any."""
        return [row for row in self.rows if (kind in row.changes if kind else row.changes)]

    @property
    def counts(self) -> dict[Kind, Rate]:
        """For each kind of change that could be seen, how many rows have it.

        Only labelled rows can be broken or fixed, so those two are counted among them.
        """
        found = Counter(kind for row in self.rows for kind in row.changes)
        labelled = sum(row.expert is not None for row in self.rows)
        totals = dict.fromkeys(KINDS, len(self.rows))
        totals["broken"] = totals["fixed"] = labelled
        if self.max_new_tokens is None:
            totals["answer"] = 0
        return {kind: Rate(found[kind], total) for kind, total in totals.items() if total}

    @property
    def rates(self) -> tuple[Rate, Rate]:
        """How many of the labelled rows the old version routes rightly, and the new one."""
        labelled = [row for row in self.rows if row.expert is not None]
        return (
            Rate(sum(bool(row.old.right) for row in labelled), len(labelled)),
            Rate(sum(bool(row.new.right) for row in labelled), len(labelled)),
        )

    @property
    def failures(self) -> list[str]:
        """A sentence for each limit of `fail_on` that was exceeded."""
        counts, sentences = self.counts, []
        for kind, limit in self.fail_on.items():
            rows, total = counts[kind]
            if rows > allowed_rows(limit, total):
                sentences.append(f"{kind}: {rows:,} of {total:,} rows, where the limit is {limit}")
        return sentences

    def to_json(self) -> str:
        """Return the counts, and the rows that changed, as JSON."""
        old, new = self.rates
        values = {
            "old": self.old,
            "new": self.new,
            "model": asdict(self.model),
            "rows": len(self.rows),
            "labelled": old.total,
            "right": {"old": old.hits, "new": new.hits},
            "counts": {kind: rate.hits for kind, rate in self.counts.items()},
            "failures": self.failures,
            "changed": [asdict(row) | {"changes": row.changes} for row in self.changed()],
        }
        return json.dumps(values, indent=1)

    def __str__(self) -> str:
        from .tables import sections

        return "\n\n".join(sections(self))
