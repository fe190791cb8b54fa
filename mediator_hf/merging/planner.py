"""Spends a byte budget across experts and tensors, where it buys the most fidelity."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Offer:
    """One way to store a delta. `loss` is the share of the expert's fidelity that it gives up.

    `setting` tells the encoder which one it is. A `keep` offer is taken whenever it fits.
    """

    bytes: int
    loss: float
    encoding: str | None = None
    setting: int = 0
    keep: bool = False


def gain_per_byte(cheaper: Offer, dearer: Offer) -> float:
    return (cheaper.loss - dearer.loss) / (dearer.bytes - cheaper.bytes)


def worthwhile(offers: Sequence[Offer]) -> list[Offer]:
    """The lower convex hull, cheapest first: each further step buys less per byte."""
    hull: list[Offer] = []
    for offer in sorted(offers, key=lambda offer: (offer.bytes, offer.loss)):
        if hull and (offer.bytes == hull[-1].bytes or offer.loss >= hull[-1].loss + offer.keep):
            continue
        while len(hull) > 1 and gain_per_byte(hull[-2], hull[-1]) <= gain_per_byte(hull[-1], offer):
            hull.pop()
        hull.append(offer)
    return hull


def plan(menus: Mapping[Key, Sequence[Offer]], budget: int, least_gain: float) -> dict[Key, Offer]:
    """One offer from each menu, of which the cheapest must be free. Best steps are taken first."""
    hulls = {key: worthwhile(offers) for key, offers in menus.items()}
    steps = [
        (gain, key, dearer)
        for key, hull in hulls.items()
        for cheaper, dearer in zip(hull, hull[1:], strict=False)
        if (gain := gain_per_byte(cheaper, dearer)) >= least_gain or dearer.keep
    ]
    chosen = {key: hull[0] for key, hull in hulls.items()}
    for _, key, offer in sorted(steps, key=lambda step: -step[0]):
        if (extra := offer.bytes - chosen[key].bytes) <= budget:
            chosen[key], budget = offer, budget - extra
    return chosen
