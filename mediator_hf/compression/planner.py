"""Spends a byte budget across experts and tensors, where it buys the most fidelity.

What a fine-tune learned is spread over its layers, so the errors of its tensors point the same way.
They add up as lengths, not as squares: an expert loses (sum of errors / sum if all shared) ** 2.
The embeddings are the exception. They are large, and what they lose is a share of its own.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Candidate:
    """One way to store a delta. `error` is the root of the divergence that it alone would cause.

    `setting` tells the encoder which one it is. A `keep` offer is taken whenever it fits.
    In an `alone` offer, `error` is instead the share of the expert's fidelity that it loses.
    """

    bytes: int
    error: float
    encoding: str | None = None
    setting: int = 0
    keep: bool = False
    alone: bool = False


# One expert's offers by tensor, as `worthwhile` leaves them. The first of each is free.
CandidatesByTensor = Mapping[str, Sequence[Candidate]]


def gain_per_byte(cheaper: Candidate, dearer: Candidate) -> float:
    return (cheaper.error - dearer.error) / (dearer.bytes - cheaper.bytes)


def lower_hull(offers: Sequence[Candidate]) -> list[Candidate]:
    """The lower convex hull, cheapest first: each further step buys less per byte."""
    hull: list[Candidate] = []
    for offer in sorted(offers, key=lambda offer: (offer.bytes, offer.error)):
        if hull and (offer.bytes == hull[-1].bytes or offer.error >= hull[-1].error):
            continue
        while len(hull) > 1 and gain_per_byte(hull[-2], hull[-1]) <= gain_per_byte(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return hull


def error_without_deltas(menus: CandidatesByTensor) -> float:
    """The error of an expert that has no deltas at all."""
    return sum(offers[0].error for offers in menus.values() if not offers[0].alone) or 1.0


def predicted_loss(menus: CandidatesByTensor, chosen: Mapping[str, Candidate]) -> float:
    """The share of an expert's fidelity that these offers should lose."""
    together = sum(offer.error for offer in chosen.values() if not offer.alone)
    return (together / error_without_deltas(menus)) ** 2 + sum(
        o.error for o in chosen.values() if o.alone
    )


class UpgradeQueue:
    """One expert's way down its menus that are, or are not, `alone`. Best steps come first."""

    def __init__(self, expert: str, menus: CandidatesByTensor, alone: bool) -> None:
        menus = {name: offers for name, offers in menus.items() if offers[0].alone == alone}
        self.expert, self.alone = expert, alone
        self.error_without_deltas = self.error = error_without_deltas(menus)
        steps = [
            (gain_per_byte(cheaper, dearer), name, dearer)
            for name, offers in menus.items()
            for cheaper, dearer in pairwise(offers)
        ]
        self.steps = sorted(steps, key=lambda step: step[0])

    def next_gain(self) -> float:
        """Fidelity per byte of the next step, as a share of the whole."""
        return self.steps[-1][0] * (
            1 if self.alone else 2 * max(self.error, 0.0) / self.error_without_deltas**2
        )


def plan(
    menus: Mapping[str, CandidatesByTensor],
    budget: int,
    least_gain: float,
    priorities: Mapping[str, float],
) -> dict[str, dict[str, Candidate]]:
    """One offer from each menu of each expert. An expert's priority is 1 unless it is given."""
    shoppers = [
        UpgradeQueue(expert, own, alone) for expert, own in menus.items() for alone in (False, True)
    ]

    def worth(shopper: UpgradeQueue) -> float:
        return shopper.next_gain() * priorities.get(shopper.expert, 1.0)

    chosen = {
        expert: {name: offers[0] for name, offers in own.items()} for expert, own in menus.items()
    }
    waiting = sorted((-worth(own), index) for index, own in enumerate(shoppers) if own.steps)
    while waiting:
        _, index = heapq.heappop(waiting)
        shopper = shoppers[index]
        worth_it = worth(shopper) >= least_gain
        _, name, offer = shopper.steps.pop()
        held = chosen[shopper.expert][name]
        if (worth_it or offer.keep) and offer.bytes - held.bytes <= budget:
            budget -= offer.bytes - held.bytes
            shopper.error -= held.error - offer.error
            chosen[shopper.expert][name] = offer
        if shopper.steps:
            heapq.heappush(waiting, (-worth(shopper), index))
    return chosen
