"""Spend a byte budget across experts and tensors, where it buys the most fidelity.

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
    """This is one way to store a delta. With no `encoding`, nothing is stored.

    `error` is the root of the divergence that it alone would cause. For an `additive` candidate,
    which is an embedding's, it is instead the share of the expert's fidelity that is lost.
    `setting` tells the encoder which candidate it is. One to `keep` is taken whenever it fits.
    """

    bytes: int
    error: float
    encoding: str | None = None
    setting: int = 0
    keep: bool = False
    additive: bool = False


# These are one expert's candidates, as `lower_hull` leaves them. A tensor's first one is free.
CandidatesByTensor = Mapping[str, Sequence[Candidate]]


def gain_per_byte(cheaper: Candidate, dearer: Candidate) -> float:
    return (cheaper.error - dearer.error) / (dearer.bytes - cheaper.bytes)


def lower_hull(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the lower convex hull, cheapest first, so that each step buys less per byte."""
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
    """Return the summed error of an expert's layers when it has no deltas at all."""
    free = (candidates[0] for candidates in by_tensor.values())
    return sum(candidate.error for candidate in free if not candidate.additive) or 1.0


def predicted_loss(
    by_tensor: CandidatesByTensor, chosen: Mapping[str, Candidate], loss_ratio: float = 1.0
) -> float:
    """Return the share of an expert's fidelity that the chosen candidates should lose."""
    together = sum(candidate.error for candidate in chosen.values() if not candidate.additive)
    additive = sum(candidate.error for candidate in chosen.values() if candidate.additive)
    return loss_ratio * (together / error_without_deltas(by_tensor)) ** 2 + additive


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
        """Return the priority that predicts the `loss` which these candidates really had.

        A loss above the prediction is blamed on the layers.
        """
        additive = predicted_loss(by_tensor, chosen, 0.0)
        together = max(predicted_loss(by_tensor, chosen) - additive, 1e-9)
        weight = min(1.0, max(loss, 1e-9) / (additive + together))
        return cls(weight, max(loss / weight - additive, together) / together)

    def loss(self, by_tensor: CandidatesByTensor, chosen: Mapping[str, Candidate]) -> float:
        """Return the weighted loss that the chosen candidates should have."""
        return self.weight * predicted_loss(by_tensor, chosen, self.loss_ratio)


class UpgradeQueue:
    """This holds one expert's steps to dearer candidates, with the best last.

    Each expert has one queue for its `additive` tensors and one for the rest.
    """

    def __init__(self, expert: str, by_tensor: CandidatesByTensor, additive: bool) -> None:
        by_tensor = {
            name: candidates
            for name, candidates in by_tensor.items()
            if candidates[0].additive == additive
        }
        self.expert, self.additive = expert, additive
        self.error_without_deltas = self.error = error_without_deltas(by_tensor)
        steps = [
            (gain_per_byte(cheaper, dearer), name, dearer)
            for name, candidates in by_tensor.items()
            for cheaper, dearer in pairwise(candidates)
        ]
        self.steps = sorted(steps, key=lambda step: step[0])

    def next_gain(self) -> float:
        """Return the share of the expert's fidelity that each byte of the next step buys."""
        gain = self.steps[-1][0]
        if self.additive:
            return gain
        # The loss is the square of the summed errors, so this is its slope.
        return gain * (2 * max(self.error, 0.0) / self.error_without_deltas**2)


def plan(
    by_expert: Mapping[str, CandidatesByTensor],
    budget: int,
    least_gain: float,
    priorities: Mapping[str, Priority],
) -> dict[str, dict[str, Candidate]]:
    """Choose one candidate for each tensor of each expert, in at most `budget` bytes.

    Starting from no deltas, it takes the step that buys the most fidelity per byte, and passes over
    any that does not fit or buys less than `least_gain`.
    """
    queues = [
        UpgradeQueue(expert, by_tensor, additive)
        for expert, by_tensor in by_expert.items()
        for additive in (False, True)
    ]

    def worth(queue: UpgradeQueue) -> float:
        priority = priorities.get(queue.expert, Priority())
        return queue.next_gain() * priority.weight * (1 if queue.additive else priority.loss_ratio)

    chosen = {
        expert: {name: candidates[0] for name, candidates in by_tensor.items()}
        for expert, by_tensor in by_expert.items()
    }
    waiting = sorted((-worth(queue), index) for index, queue in enumerate(queues) if queue.steps)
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
