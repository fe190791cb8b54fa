"""Define variants of the auto recipe, for the budget sweep and the ablation."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

from mediator_hf import Report, merge
from mediator_hf.compression.compressor import Compressor, Corrections, Plan
from mediator_hf.compression.encoders.grid import GridEncoder
from mediator_hf.compression.planning import target_compressor
from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.job.context import Job

CALIBRATION_PIECES = ("*.calibration.piece", "*.sensitivity.piece")


def copy_calibration(source: Path, target: Path) -> None:
    for path in (path for pattern in CALIBRATION_PIECES for path in source.glob(pattern)):
        if not (target / path.name).exists():
            shutil.copyfile(path, target / path.name)


class Caching(Compressor):
    """This keeps each expert's calibration in `store`, since no budget or variant changes it."""

    store: ClassVar[Path]

    def __init__(self, job: Job, *others: Any) -> None:
        super().__init__(job, *others)
        options = job.options
        text = f"{options.calibration_tokens}-{options.max_prompts}" if job.samples else "none"
        self.folder = self.store / "-".join([options.centre, *job.experts, text])
        self.folder.mkdir(parents=True, exist_ok=True)

    def write_deltas(self, budget: int) -> None:
        copy_calibration(self.folder, self.job.scratch)
        super().write_deltas(budget)
        copy_calibration(self.job.scratch, self.folder)


class CachingForTarget(Caching, target_compressor.TargetCompressor):
    pass


class EvenSplit(Caching):
    """This has no planner: each matrix gets its best candidate at the same bits a weight."""

    def candidates(self, name: str, likely_bytes: float) -> dict[str, list[Candidate]]:
        pool = self.job.pool
        share = self.job.options.budget / len(pool.experts)
        candidates = super().candidates(name, share * pool.model_bytes)
        for tensor, offered in candidates.items():
            if len(shape := pool.shapes[tensor]) > 1:
                fitting = [
                    c for c in offered if c.bytes <= share * shape.numel() * pool.dtype.itemsize
                ]
                best = min(fitting, key=lambda c: c.error)
                candidates[tensor] = [offered[0], replace(best, keep=True)]
        return candidates


class NoCorrection(Caching):
    """This leaves the deltas at their least-squares scale."""

    def choose(self, *arguments: Any) -> tuple[Plan, Corrections]:
        return super().choose(*arguments)[0], {}


class NoGrid(Caching):
    """This stores only low-rank and sparse deltas."""

    def write_deltas(self, budget: int) -> None:
        with mock.patch.object(GridEncoder, "candidates", return_value=()):
            super().write_deltas(budget)


def merge_variant(variant: type[Caching], store: Path, **options: Any) -> Report | None:
    """Merge with a variant in place of the usual compressor. `options` are those of `merge`."""
    Caching.store = store
    kinds = {"Compressor": variant, "TargetCompressor": CachingForTarget}
    with mock.patch.multiple(target_compressor, **kinds):
        return merge(**options)
