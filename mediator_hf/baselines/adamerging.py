"""AdaMerging (Yang et al., 2024) trains a weight for each tensor and expert, on entropy."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.model.streaming import streamed_model
from mediator_hf.job.work import Work
from mediator_hf.options import MergeOptions
from mediator_hf.prompts import Sample
from mediator_hf.repository.report.report import Report

from .static import StaticRecipe, task_vectors, with_buffers, write_static
from .training import (
    LEARNING_RATE,
    prompt_entropy,
    response_loss,
    steps_of,
    train,
    training_memory,
    training_work,
)

INITIAL_WEIGHT = 0.3
PUBLISHED_STEPS, HIGHEST_RATE = 500, 1e-2


def adamerge(base: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
    """Return θ0 + Σ clamp(λi, 0, 1) · τi, for task vectors [experts, *shape] and λ [experts]."""
    return base + torch.tensordot(weights.clamp(0, 1), vectors, 1)


def learning_rate(steps: int) -> float:
    """Return Adam's rate. A step moves a weight by about that, so fewer steps need a higher one."""
    return min(HIGHEST_RATE, LEARNING_RATE * max(1, PUBLISHED_STEPS / max(1, steps)))


class AdaMerging(StaticRecipe):
    """Task arithmetic whose weights are trained to make the model sure of the experts' prompts."""

    @classmethod
    def extra_memory(cls, options: MergeOptions) -> float:
        return training_memory(options)

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        return super().work(options, metadata) | training_work(options, metadata)

    def run(self, report: Report) -> None:
        job = self.job
        rate = learning_rate(steps_of(job))
        tensors = {name: task_vectors(job, name) for name in job.layout.parts}
        initial = job.options.scale or INITIAL_WEIGHT
        start = torch.full([len(job.pool.experts)], initial, device=job.device)
        weights = {name: start.clone() for name in tensors}

        def merged(name: str) -> Tensor:
            return adamerge(*tensors[name], weights[name])

        model = streamed_model(job.pool.config, with_buffers(job, merged), job.device)

        def losses(batch: list[Sample]) -> Iterator[Tensor]:
            yield prompt_entropy(model, batch, job)

        watched = partial(response_loss, model, job=job)
        train(job, report, weights.values(), losses, learning_rate=rate, watched=watched)
        write_static(job, merged)
