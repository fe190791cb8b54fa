"""Gives format 1's Gaussian router one more expert, and leaves all its other numbers alone."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import torch
from torch import Tensor

from mediator_hf.notes import Note
from mediator_hf.runtime.routers import GaussianRouter

from .editing import ROWS

FOLDS = 4
MOST_PROMPTS = 500
CONFUSED_SHARE = 0.2
# An expert keeps its prompts up to this many standard deviations towards the background.
TOLERATED_DEVIATIONS = 2.4
# One that needs this much tolerance takes everyday prompts itself, and keeps all that it has.
GENERALIST = 0.5
RADIUS_QUANTILE, RADIUS_MARGIN = 0.98, 2.0


def limits(distances: Tensor, leans: Tensor) -> tuple[Tensor, Tensor]:
    """An expert's radius and tolerance, from its held-out prompts."""
    tolerance = (leans.mean() + TOLERATED_DEVIATIONS * leans.std()).clamp(min=0)
    if tolerance > GENERALIST:
        tolerance = tolerance.maximum(leans.max())
    return RADIUS_MARGIN * distances.quantile(RADIUS_QUANTILE), tolerance


def fit_row(router: GaussianRouter, features: Tensor, fallback: Tensor) -> Tensor:
    """Append the last class that the settings list. Returns who gets each prompt, held out."""
    for name in ROWS[router.kind]:
        rows = getattr(router, name)
        setattr(router, name, torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]))
    points = router.whiten(features)

    def held_out() -> Iterator[Tensor]:
        """Each fold of the points, while the new mean is that of the rest."""
        for fold in range(FOLDS):
            held = torch.arange(len(points)) % FOLDS == fold
            router.means[-1] = points[~held].mean(0)
            yield points[held]

    distances = torch.cat([(at - router.means[-1]).square().sum(-1) for at in held_out()])
    router.offsets[-1] = distances.mean() / (len(points) + 1)
    leans = [
        router.leans(at, torch.full((len(at),), -1), router.background, 0.0)[:, 0]
        for at in held_out()
    ]
    router.radii[-1], router.tolerances[-1] = limits(distances, torch.cat(leans))
    chosen = torch.cat([router.class_logits(at, fallback).argmax(-1) for at in held_out()])
    router.means[-1] = points.mean(0)
    return chosen


def share_taken(router: GaussianRouter, label: int) -> float:
    """An estimate of the share of a class's prompts that lie past half way to the last class."""
    means, offsets = router.means, router.offsets
    # Less the errors of the two means, which would part even two samples of the same prompts.
    gap = (means[label] - means[-1]).square().sum() - offsets[label] - offsets[-1]
    variance = max(1.0, float(router.radii[label]) / RADIUS_MARGIN / means.shape[1])
    return NormalDist().cdf(-math.sqrt(max(0.0, float(gap)) / variance) / 2)


def rivalry_warnings(router: GaussianRouter, names: list[str], row: dict[str, int]) -> list[Note]:
    """`row` counts where the last class's prompts went. The other classes' prompts are gone."""
    *others, new = (names[member] for member in router.settings["classes"])
    taken = {other: share_taken(router, label) for label, other in enumerate(others)}
    warnings = []
    for other, count in row.items():
        lost, gained = count / sum(row.values()), taken.get(other, 0.0)
        if other != new and max(lost, gained) >= CONFUSED_SHARE:
            estimate = f", and {new} may take {gained:.0%} of {other}'s" * (other in taken)
            warnings.append(
                Note(
                    f"the prompts of {other} and {new} are hard to tell apart: {lost:.0%} of "
                    f"{new}'s go to {other}{estimate}. Give more typical prompts, or choose with "
                    "route=.",
                    "confusable",
                    [other, new],
                )
            )
    return warnings
