"""Compute task vectors, and write a stock checkpoint from a formula, one shard at a time."""

import copy
from functools import partial

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from mediator_hf.checkpoints import InputMetadata, meta_model
from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.options import MergeOptions
from mediator_hf.progress import stage, track
from mediator_hf.recipes.formulas import running_mean
from mediator_hf.recipes.recipe import Recipe
from mediator_hf.repository.storage.shards import (
    finish_shards,
    part_files,
    shard_groups,
    shard_limit,
    write_shards,
)
from mediator_hf.repository.writer import stored_as


class StaticRecipe(Recipe):
    """A recipe whose result is a stock checkpoint, with no router and no deltas."""

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        """Nothing is routed, so any architecture will do."""

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        return 0


def task_vectors(job: Job, name: str) -> tuple[Tensor, Tensor]:
    """Return the base's tensor, and each expert's difference from it, shaped [experts, *shape]."""
    base = job.read(job.pool.base, name)
    experts = torch.stack([job.read(expert, name) for expert in job.pool.experts.values()])
    return base, experts.sub_(base)


def expert_mean(job: Job, name: str) -> Tensor:
    """Return the mean of the experts' tensors `name`, reading one at a time."""
    return running_mean(job.read(expert, name) for expert in job.pool.experts.values())


def task_arithmetic(job: Job, name: str, scale: float) -> Tensor:
    """Return θ0 + scale · Σ τi for the tensor `name`."""
    base = job.read(job.pool.base, name)
    return expert_mean(job, name).sub_(base).mul_(scale * len(job.pool.experts)).add_(base)


def with_buffers(job: Job, parameter: Reader) -> Reader:
    """Extend a formula for parameters to the saved buffers.

    A floating-point buffer is averaged, and an integer one is the base's.
    """

    def read(name: str) -> Tensor:
        if name in job.layout.parts:
            return parameter(name)
        buffer = job.pool.base.read(name)
        return expert_mean(job, name).to(buffer.dtype) if buffer.is_floating_point() else buffer

    return read


def write_static(job: Job, merged: Reader) -> None:
    """Write the stock checkpoint whose parameter `name` is `merged(name)`."""
    pool = job.pool
    model = meta_model(pool.config)

    def parameter(name: str) -> Tensor:
        tensor = pool.base.read(name) if pool.is_untouched(name) else merged(name)
        return stored_as(tensor, pool.dtype, name)

    read = with_buffers(job, parameter)

    def write(part: str, names: list[str]) -> None:
        # Other tools expect the names on disk, which are not always those in memory.
        tensors = revert_weight_conversion(model, {name: read(name) for name in names})
        write_shards(job.folder, part, tensors.items(), shard_limit(pool.model_bytes))

    with job.timed("weights"), stage("weights"):
        for number, names in enumerate(track(shard_groups(pool.shapes, pool.dtype), "Merging")):
            part = f"part-{number:05}"
            job.cache.get_or_compute(
                part, partial(write, part, names), partial(part_files, job.folder, part)
            )
        finish_shards(job.folder)
    config = copy.deepcopy(pool.config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(job.folder)
