"""Spends a byte budget across experts and tensors, where it buys the most fidelity.

A fine-tune's skill is spread over its layers, so the errors in its tensors are strongly correlated.
The planner therefore sums them before squaring: an expert loses (sum of errors / sum of errors with
no deltas) ** 2 of its fidelity. The embeddings are the exception, and their loss is simply added.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class Candidate:
    """One way to store a delta. `error` is the root of the divergence that it alone would cause.

    `setting` tells the encoder which one it is. One to `keep` is taken whenever it fits.
    Where `alone` is set, `error` is instead the share of the expert's fidelity that it loses.
    """

    bytes: int
    error: float
    encoding: str | None = None
    setting: int = 0
    keep: bool = False
    alone: bool = False


# One expert's candidates by tensor, as `lower_hull` leaves them. The first of each is free.
CandidatesByTensor = Mapping[str, Sequence[Candidate]]


def gain_per_byte(cheaper: Candidate, dearer: Candidate) -> float:
    return (cheaper.error - dearer.error) / (dearer.bytes - cheaper.bytes)


def lower_hull(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The lower convex hull, cheapest first: each further step buys less per byte."""
    hull: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: (candidate.bytes, candidate.error)):
        if hull and (candidate.bytes == hull[-1].bytes or candidate.error >= hull[-1].error):
            continue
        while len(hull) > 1 and gain_per_byte(hull[-2], hull[-1]) <= gain_per_byte(
            hull[-1], candidate
        ):
            hull.pop()
        hull.append(candidate)
    return hull


def error_without_deltas(by_tensor: CandidatesByTensor) -> float:
    """The error of an expert that has no deltas at all."""
    return (
        sum(candidates[0].error for candidates in by_tensor.values() if not candidates[0].alone)
        or 1.0
    )


def predicted_loss(
    by_tensor: CandidatesByTensor, chosen: Mapping[str, Candidate], loss_ratio: float = 1.0
) -> float:
    """The share of an expert's fidelity that these candidates should lose."""
    together = sum(candidate.error for candidate in chosen.values() if not candidate.alone)
    alone = sum(candidate.error for candidate in chosen.values() if candidate.alone)
    return loss_ratio * (together / error_without_deltas(by_tensor)) ** 2 + alone


class Priority(NamedTuple):
    """This says how an expert's predicted loss is weighed against the others'.

    `weight` is how much its fidelity counts. `loss_ratio` is how many times more its layers lose
    than is predicted, since their errors combine in ways that the embeddings' do not.
    """

    weight: float = 1.0
    loss_ratio: float = 1.0

    @classmethod
    def measured(
        cls, by_tensor: CandidatesByTensor, chosen: Mapping[str, Candidate], loss: float
    ) -> "Priority":
        """For an expert that had this `loss` with these candidates. The layers get most blame."""
        alone = predicted_loss(by_tensor, chosen, 0.0)
        together = max(predicted_loss(by_tensor, chosen) - alone, 1e-9)
        weight = min(1.0, max(loss, 1e-9) / (alone + together))
        return cls(weight, max(loss / weight - alone, together) / together)

    def loss(self, by_tensor: CandidatesByTensor, chosen: Mapping[str, Candidate]) -> float:
        return self.weight * predicted_loss(by_tensor, chosen, self.loss_ratio)


class UpgradeQueue:
    """One expert's steps to dearer candidates that are, or are not, `alone`. The best is last."""

    def __init__(self, expert: str, by_tensor: CandidatesByTensor, alone: bool) -> None:
        by_tensor = {
            name: candidates
            for name, candidates in by_tensor.items()
            if candidates[0].alone == alone
        }
        self.expert, self.alone = expert, alone
        self.error_without_deltas = self.error = error_without_deltas(by_tensor)
        steps = [
            (gain_per_byte(cheaper, dearer), name, dearer)
            for name, candidates in by_tensor.items()
            for cheaper, dearer in pairwise(candidates)
        ]
        self.steps = sorted(steps, key=lambda step: step[0])

    def next_gain(self) -> float:
        """Fidelity per byte of the next step, as a share of the whole."""
        return self.steps[-1][0] * (
            1 if self.alone else 2 * max(self.error, 0.0) / self.error_without_deltas**2
        )


def plan(
    by_expert: Mapping[str, CandidatesByTensor],
    budget: int,
    least_gain: float,
    priorities: Mapping[str, Priority],
) -> dict[str, dict[str, Candidate]]:
    """One candidate for each tensor of each expert."""
    queues = [
        UpgradeQueue(expert, own, alone)
        for expert, own in by_expert.items()
        for alone in (False, True)
    ]

    def worth(queue: UpgradeQueue) -> float:
        priority = priorities.get(queue.expert, Priority())
        return queue.next_gain() * priority.weight * (1 if queue.alone else priority.loss_ratio)

    chosen = {
        expert: {name: candidates[0] for name, candidates in own.items()}
        for expert, own in by_expert.items()
    }
    waiting = sorted((-worth(own), index) for index, own in enumerate(queues) if own.steps)
    while waiting:
        _, index = heapq.heappop(waiting)
        queue = queues[index]
        worth_it = worth(queue) >= least_gain
        _, name, candidate = queue.steps.pop()
        held = chosen[queue.expert][name]
        if (worth_it or candidate.keep) and candidate.bytes - held.bytes <= budget:
            budget -= candidate.bytes - held.bytes
            queue.error -= held.error - candidate.error
            chosen[queue.expert][name] = candidate
        if queue.steps:
            heapq.heappush(waiting, (-worth(queue), index))
    return chosen
