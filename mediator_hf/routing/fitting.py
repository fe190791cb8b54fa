"""What fitting any router needs: the prompts' features, and an account of the result."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.job.context import Job
from mediator_hf.notes import Note
from mediator_hf.repository.report.router_report import RouterReport
from mediator_hf.runtime.routers import Router, allow_exit, states_after
from mediator_hf.runtime.sentence_encoder import batches_by_length


@dataclass
class FittedRouter:
    """`stand_ins` are public prompts to calibrate on, for the experts that have none.

    `notice` is the licence notice of the router's encoder.
    """

    router: Router
    temperature: float
    report: RouterReport
    warnings: list[Note]
    fallback_blend: dict[str, float] | None = None
    stand_ins: dict[str, list[str]] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    notice: str | None = None


# Fits a router to the finished centre.
RouterFitter = Callable[[Reader], FittedRouter]


def router_bytes(router: Router | None) -> int:
    return sum(buffer.nbytes for buffer in router.buffers()) if router else 0


def classes_of(job: Job) -> list[int]:
    return [list(job.members).index(name) for name in job.samples]


def fallback_row(job: Job) -> Tensor:
    return torch.tensor([float(name == job.fallback) for name in job.members])


def prompt_features(job: Job, centre: Reader, router: Router, prompts: list[list[int]]) -> Tensor:
    """Features [prompts, features] exactly as the runtime computes them, from the centre."""
    model = streamed_model(job.pool.config, centre, job.device, job.cache_bytes)
    last_layer = allow_exit(model, router.settings["layers"])
    # A prompt that is all frame still needs a row.
    rows = [router.tokens(prompt) or router.settings["lead"] + prompt[-1:] for prompt in prompts]
    batches = batches_by_length(rows)

    @torch.no_grad()
    def features(batch: list[int]) -> Tensor:
        # Padding on the right is harmless, since attention is causal.
        width = len(rows[batch[-1]])
        ids = torch.tensor([rows[i] + rows[i][-1:] * (width - len(rows[i])) for i in batch])
        states = states_after(model, last_layer, ids.to(job.device))
        pooled = [router.pool(own[: len(rows[i])]) for own, i in zip(states, batch, strict=True)]
        return torch.stack(pooled).cpu()

    by_length = torch.cat(job.distributed.map(features, batches, "Reading prompts"))
    return by_length[torch.tensor([index for batch in batches for index in batch]).argsort()]


def leader_counts(job: Job, weights: Tensor) -> dict[str, int]:
    counts = weights.argmax(-1).bincount(minlength=len(job.members))
    return dict(zip(job.members, counts.tolist(), strict=True))


def held_out_report(job: Job, router: Router, labels: Tensor, weights: Tensor) -> RouterReport:
    """`weights` are the routes of held-out prompts, and `labels` index `job.samples`."""
    confusion = {
        name: leader_counts(job, weights[labels == label]) for label, name in enumerate(job.samples)
    }
    return RouterReport(kind=router.kind, bytes=router_bytes(router), confusion=confusion)
