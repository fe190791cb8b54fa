"""Define the result of routing one row of a file, and the counts that are made of many."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from mediator_hf.notes import one_line
from mediator_hf.repository.report.router_report import Rate
from mediator_hf.runtime.routes import Reason

# A call is close if the runner-up has at least this share of the leader's probability.
CLOSE_CALL = 0.25
BIN_EDGES = (0.0, 0.5, 0.7, 0.9, 0.99, 1.0)
NAME_LENGTH = 28

# These count rows by a pair of experts' names.
Pairs = Counter[tuple[str, str]]


@dataclass(frozen=True)
class RoutedPrompt:
    """This is a row with its result.

    Attributes:
        index: Its position among the rows that were read, from 0.
        place: Where it was read, such as "traffic.csv, line 7".
        expert: Its label, if it has one.
        kind: The group of rows that it is scored with, if it has one.
        reason: Its leader, and why that was chosen.
        right: Whether the leader is the one that the label asks for. It is None without a label.
        confidence: The router's probability of the leader.
        runner_up: The likeliest of the other experts, or None if no other has any probability.
        runner_up_probability: The router's probability of that expert.
    """

    index: int
    place: str
    expert: str | None
    kind: str | None
    reason: Reason
    right: bool | None
    confidence: float
    runner_up: str | None
    runner_up_probability: float

    @property
    def is_close_call(self) -> bool:
        is_near = self.runner_up_probability >= CLOSE_CALL * self.confidence
        return self.runner_up is not None and is_near


class ConfidenceBin(NamedTuple):
    """These are the labelled rows with a confidence from `low` up to `high`.

    The router is calibrated if their `mean` confidence is near the `rate` at which they are right.
    """

    low: float
    high: float
    mean: float
    rate: Rate


def rate_of(rows: Iterable[RoutedPrompt]) -> Rate:
    """Return how many of the labelled rows were routed rightly."""
    marks = [row.right for row in rows if row.right is not None]
    return Rate(sum(marks), len(marks))


def least_sure_first(rows: Iterable[RoutedPrompt]) -> list[RoutedPrompt]:
    """Sort the rows by their confidence. Those that tie keep their order."""
    return sorted(rows, key=lambda row: row.confidence)


def outcomes(rows: Iterable[RoutedPrompt]) -> Pairs:
    """Count the labelled rows by their label and their leader."""
    return Counter((row.expert, row.reason.leader) for row in rows if row.expert)


def confusions(rows: Iterable[RoutedPrompt]) -> Pairs:
    """Count the rows that went wrong by their label and their leader."""
    return outcomes(row for row in rows if not row.right)


def close_calls(rows: Iterable[RoutedPrompt]) -> Pairs:
    """Count the close calls among the rows with no label, by their leader and their runner-up."""
    close = (row for row in rows if row.expert is None and row.is_close_call)
    return Counter((row.reason.leader, str(row.runner_up)) for row in close)


def calibration(rows: Iterable[RoutedPrompt]) -> list[ConfidenceBin]:
    """Group the labelled rows by their confidence, and leave out the bins that are empty."""
    bins: dict[int, list[RoutedPrompt]] = defaultdict(list)
    for row in rows:
        if row.right is not None:
            bins[bisect_right(BIN_EDGES[1:-1], row.confidence)].append(row)
    return [
        ConfidenceBin(
            BIN_EDGES[at], BIN_EDGES[at + 1], fmean(row.confidence for row in held), rate_of(held)
        )
        for at, held in sorted(bins.items())
    ]


def short_name(name: str) -> str:
    """Return a name that fits a label. Both its ends are kept, as either may tell it apart."""
    name, end = one_line(name), (NAME_LENGTH - 3) // 2
    return name if len(name) <= NAME_LENGTH else f"{name[:end]}...{name[-end:]}"
