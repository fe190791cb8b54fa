"""Spends a byte budget across experts and tensors, where it buys the most fidelity.

What a fine-tune learned is spread over its layers, so the errors of its tensors point the same way.
They add up as lengths, not as squares: an expert loses (sum of errors / sum if all shared) ** 2.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Offer:
    """One way to store a delta. `error` is the root of the divergence that it alone would cause.

    `setting` tells the encoder which one it is. A `keep` offer is taken whenever it fits.
    """

    bytes: int
    error: float
    encoding: str | None = None
    setting: int = 0
    keep: bool = False


# One expert's offers by tensor, as `worthwhile` leaves them. The first of each is free.
Menus = Mapping[str, Sequence[Offer]]


def gain_per_byte(cheaper: Offer, dearer: Offer) -> float:
    return (cheaper.error - dearer.error) / (dearer.bytes - cheaper.bytes)


def worthwhile(offers: Sequence[Offer]) -> list[Offer]:
    """The lower convex hull, cheapest first: each further step buys less per byte."""
    hull: list[Offer] = []
    for offer in sorted(offers, key=lambda offer: (offer.bytes, offer.error)):
        if hull and (offer.bytes == hull[-1].bytes or offer.error >= hull[-1].error):
            continue
        while len(hull) > 1 and gain_per_byte(hull[-2], hull[-1]) <= gain_per_byte(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return hull


def stake(menus: Menus) -> float:
    """The error of an expert that has no deltas at all."""
    return sum(offers[0].error for offers in menus.values()) or 1.0


class Shopper:
    """One expert's way down its menus, best steps first."""

    def __init__(self, menus: Menus) -> None:
        self.stake = self.error = stake(menus)
        self.chosen = {name: offers[0] for name, offers in menus.items()}
        steps = [
            (gain_per_byte(cheaper, dearer), name, dearer)
            for name, offers in menus.items()
            for cheaper, dearer in pairwise(offers)
        ]
        self.steps = sorted(steps, key=lambda step: step[0])

    def next_gain(self) -> float:
        """Fidelity per byte of the next step, as a share of the whole."""
        return 2 * max(self.error, 0.0) * self.steps[-1][0] / self.stake**2


def plan(menus: Mapping[str, Menus], budget: int, least_gain: float) -> dict[str, dict[str, Offer]]:
    """One offer from each menu of each expert."""
    shoppers = {expert: Shopper(own) for expert, own in menus.items()}
    while waiting := [shopper for shopper in shoppers.values() if shopper.steps]:
        shopper = max(waiting, key=Shopper.next_gain)
        worth_it = shopper.next_gain() >= least_gain
        _, name, offer = shopper.steps.pop()
        held = shopper.chosen[name]
        if (worth_it or offer.keep) and offer.bytes - held.bytes <= budget:
            budget -= offer.bytes - held.bytes
            shopper.error -= held.error - offer.error
            shopper.chosen[name] = offer
    return {expert: shopper.chosen for expert, shopper in shoppers.items()}
