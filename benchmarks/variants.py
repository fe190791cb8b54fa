"""Variants of the auto recipe for the budget sweep and the ablation."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from mediator_hf import Report, merge
from mediator_hf.compression.compressor import LARGEST_SHARE, Compressor
from mediator_hf.compression.planner import Candidate
from mediator_hf.compression.rescaling import NO_CORRECTION, ScaleCorrection
from mediator_hf.compression.target_compressor import TargetCompressor
from mediator_hf.job.context import Job
from mediator_hf.runtime.deltas import Delta


def cached(path: Path, work: Callable[[], Any]) -> Any:
    if not path.exists():
        torch.save(work(), path)
    return torch.load(path, weights_only=False)


class Caching(Compressor):
    """Keeps the priced candidates in `store`, so that another budget needs only a new plan.

    Merge the largest budget first, since it bounds what is fitted.
    """

    store: ClassVar[Path]

    def __init__(self, job: Job, *others: Any) -> None:
        super().__init__(job, *others)
        options = job.options
        text = f"{options.calibration_tokens}-{options.max_prompts}" if job.samples else "none"
        text += "-low-rank" if options.target else ""
        self.cache_folder = self.store / "-".join([options.centre, *job.members, text])
        self.cache_folder.mkdir(parents=True, exist_ok=True)

    def tensor_bytes(self, name: str) -> int:
        return self.job.pool.shapes[name].numel() * self.job.pool.dtype.itemsize

    def allows(self, name: str, candidate: Candidate) -> bool:
        """Whether a merge at this budget would have fitted the candidate."""
        most = LARGEST_SHARE * self.job.options.budget * self.tensor_bytes(name)
        return candidate.encoding not in ("int4", "grid") or candidate.bytes <= most

    def candidates(self, member: str) -> dict[str, list[Candidate]]:
        price = functools.partial(super().candidates, member)
        every = cached(self.cache_folder / f"{member}.candidates", price)
        return {name: [c for c in own if self.allows(name, c)] for name, own in every.items()}


class CachingForTarget(Caching, TargetCompressor):
    """The two engines reach the same tensors of a Llama, so they can share its candidates."""


class EvenSplit(Caching):
    """No planner: each matrix of each expert gets its best candidate at the same bits a weight."""

    def candidates(self, member: str) -> dict[str, list[Candidate]]:
        share = self.job.options.budget / len(self.job.pool.experts)
        candidates = super().candidates(member)
        for name, own in candidates.items():
            if len(self.job.pool.shapes[name]) > 1:
                fitting = [c for c in own if c.bytes <= share * self.tensor_bytes(name)]
                candidates[name] = [own[0], replace(min(fitting, key=lambda c: c.error), keep=True)]
        return candidates


class NoCorrection(Caching):
    """The deltas keep their least-squares scale."""

    def delta(
        self, member: str, name: str, candidate: Candidate, correction: ScaleCorrection
    ) -> Delta:
        return super().delta(member, name, candidate, NO_CORRECTION)


class NoGrid(Caching):
    """Low rank and sparse only."""

    def allows(self, name: str, candidate: Candidate) -> bool:
        return candidate.encoding != "grid" and super().allows(name, candidate)


def merge_variant(variant: type[Caching], store: Path, **options: Any) -> Report | None:
    Caching.store = store
    with mock.patch.multiple(
        "mediator_hf.recipes.auto", Compressor=variant, TargetCompressor=CachingForTarget
    ):
        return merge(**options)
