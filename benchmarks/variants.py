"""Variants of the auto recipe for the budget sweep and the ablation."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from mediator_hf import Report, merge
from mediator_hf.compression.planner import Candidate
from mediator_hf.compression.rescaling import NO_CORRECTION, ScaleCorrection
from mediator_hf.job.context import Job
from mediator_hf.recipes.auto import LARGEST_SHARE, Auto
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.runtime.deltas import Delta


def remembered(path: Path, work: Callable[[], Any]) -> Any:
    if not path.exists():
        torch.save(work(), path)
    return torch.load(path, weights_only=False)


class Remembering(Auto):
    """Keeps calibration and router in `store`, so that another budget needs only a new plan.

    Merge the largest budget first, since it bounds what is fitted.
    """

    store: ClassVar[Path]
    reports_fidelity: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        options = job.options
        text = f"{options.calibration_tokens}-{options.max_prompts}" if job.samples else "none"
        self.spool = self.store / "-".join([options.centre, *job.members, text])
        self.spool.mkdir(parents=True, exist_ok=True)
        if not self.reports_fidelity:
            self.judge = mock.Mock(**{"fidelities.return_value": {}})

    def tensor_bytes(self, name: str) -> int:
        return self.job.pool.shapes[name].numel() * self.job.pool.dtype.itemsize

    def allows(self, name: str, offer: Candidate) -> bool:
        """Whether a merge at this budget would have fitted the offer."""
        most = LARGEST_SHARE * self.job.options.budget * self.tensor_bytes(name)
        return offer.encoding not in ("int4", "grid") or offer.bytes <= most

    def offers(self, member: str) -> dict[str, list[Candidate]]:
        every = remembered(
            self.spool / f"{member}.offers", functools.partial(super().offers, member)
        )
        return {name: [o for o in own if self.allows(name, o)] for name, own in every.items()}

    def fit_router(self) -> FittedRouter:
        return remembered(self.spool / "router", super().fit_router)


class Complete(Remembering):
    """The recipe as `merge` runs it, report included."""

    reports_fidelity = True


class EvenSplit(Remembering):
    """No planner: every matrix of every expert gets the best offer at the same bits a weight."""

    def offers(self, member: str) -> dict[str, list[Candidate]]:
        share = self.job.options.budget / len(self.job.pool.experts)
        offers = super().offers(member)
        for name, own in offers.items():
            if len(self.job.pool.shapes[name]) > 1:
                fitting = [o for o in own if o.bytes <= share * self.tensor_bytes(name)]
                offers[name] = [own[0], replace(min(fitting, key=lambda o: o.error), keep=True)]
        return offers


class NoCorrection(Remembering):
    """The deltas keep their least-squares scale."""

    def delta(self, member: str, name: str, offer: Candidate, boost: ScaleCorrection) -> Delta:
        return super().delta(member, name, offer, NO_CORRECTION)


class NoGrid(Remembering):
    """Low rank and sparse only."""

    def allows(self, name: str, offer: Candidate) -> bool:
        return offer.encoding != "grid" and super().allows(name, offer)


def merge_variant(variant: type[Remembering], store: Path, **options: Any) -> Report | None:
    Remembering.store = store
    with mock.patch.dict("mediator_hf.merging.merge.ROUTED_RECIPES", auto=variant):
        return merge(**options)
