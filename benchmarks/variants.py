"""Variants of the auto recipe for the budget sweep and the ablation."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from mediator_hf import Report, merge
from mediator_hf.merging import pipeline
from mediator_hf.merging.job import Job
from mediator_hf.merging.planner import Offer, worthwhile
from mediator_hf.merging.recipe_auto import Auto
from mediator_hf.merging.rescaling import NO_BOOST, Boost
from mediator_hf.merging.routing import FittedRouter
from mediator_hf.merging.sensitivity import Sensitivity
from mediator_hf.runtime.delta import Delta


def remembered(path: Path, work: Callable[[], Any]) -> Any:
    if not path.exists():
        torch.save(work(), path)
    return torch.load(path, weights_only=False)


class Remembering(Auto):
    """Keeps calibration and router in `store`, so that another budget needs only a new plan.

    Merge the largest budget first, since it bounds what is fitted.
    """

    store: ClassVar[Path]
    fit: ClassVar[str] = "auto"
    reports_fidelity: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.key = "-".join([job.options.centre, *job.members])
        self.spool = self.store / f"{self.key}-{self.fit if job.samples else 'uncalibrated'}"
        self.spool.mkdir(parents=True, exist_ok=True)
        if not self.reports_fidelity:
            self.judge = mock.Mock(**{"fidelities.return_value": {}})

    def menus(self, member: str) -> dict[str, list[Offer]]:
        return remembered(self.spool / f"{member}.menus", functools.partial(super().menus, member))

    def fit_router(self) -> FittedRouter:
        return remembered(self.store / f"{self.key}.router", super().fit_router)


class Complete(Remembering):
    """The recipe as `merge` runs it, report included."""

    reports_fidelity = True


class EvenSplit(Remembering):
    """No planner: every matrix of every expert gets the same bits a weight."""

    def menus(self, member: str) -> dict[str, list[Offer]]:
        pool = self.job.pool
        share = self.job.options.budget / len(pool.experts)
        menus = super().menus(member)
        for name, offers in menus.items():
            size = pool.shapes[name].numel() * pool.dtype.itemsize
            if len(pool.shapes[name]) > 1:
                fitting = [offer for offer in offers if offer.bytes <= share * size]
                menus[name] = worthwhile([offers[0], fitting[-1]])
        return menus


class NoBoost(Remembering):
    """The deltas keep their least-squares scale."""

    def delta(self, member: str, name: str, offer: Offer, boost: Boost) -> Delta:
        return super().delta(member, name, offer, NO_BOOST)


class NoGrid(Remembering):
    """Low rank and sparse only."""

    fit = "no-grid"

    def price(self, member: str, name: str, sensitivity: Sensitivity) -> list[Offer]:
        return [
            offer for offer in super().price(member, name, sensitivity) if offer.encoding != "grid"
        ]


def merge_variant(variant: type[Remembering], store: Path, **options: Any) -> Report | None:
    Remembering.store = store
    with mock.patch.dict(pipeline.ROUTED_RECIPES, auto=variant):
        return merge(**options)
