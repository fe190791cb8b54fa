"""What fitting any router needs: the prompts' features, and an account of the result."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from mediator_hf.checkpoints.streaming import Reader, streamed_model
from mediator_hf.job.context import Job
from mediator_hf.notes import Note
from mediator_hf.repository.report import RouterReport
from mediator_hf.runtime.routers import Router, allow_exit, states_after

BATCH_TOKENS = 2048
# Two experts are hard to tell apart if this share of their prompts goes to the other.
CONFUSED_SHARE = 0.2


@dataclass
class FittedRouter:
    router: Router
    temperature: float
    report: RouterReport
    warnings: list[Note]


def classes_of(job: Job) -> list[int]:
    return [list(job.members).index(name) for name in job.samples]


def fallback_row(job: Job) -> Tensor:
    return torch.tensor([float(name == job.fallback) for name in job.members])


def prompt_features(job: Job, centre: Reader, router: Router, prompts: list[list[int]]) -> Tensor:
    """Features [prompts, features] exactly as the runtime computes them, from the centre."""
    model = streamed_model(job.pool.config, centre, job.device, keep_bytes=300_000_000)
    last_layer = allow_exit(model, router.settings["layers"])
    # A prompt that is all frame still needs a row.
    rows = [router.tokens(prompt) or router.settings["lead"] + prompt[-1:] for prompt in prompts]
    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if not batches or (len(batches[-1]) + 1) * len(rows[index]) > BATCH_TOKENS:
            batches.append([])
        batches[-1].append(index)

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


def account(
    job: Job, router: Router, temperature: float, labels: Tensor, weights: Tensor
) -> FittedRouter:
    """`weights` are the routes of held-out prompts, and `labels` index `job.samples`."""
    chosen = weights.argmax(-1)
    confusion = {
        name: {
            member: int(((labels == label) & (chosen == index)).sum())
            for index, member in enumerate(job.members)
        }
        for label, name in enumerate(job.samples)
    }
    size = sum(buffer.nbytes for buffer in router.buffers())
    report = RouterReport(kind=router.kind, bytes=size, confusion=confusion)
    return FittedRouter(router, temperature, report, confusion_warnings(confusion))


def confusion_warnings(confusion: dict[str, dict[str, int]]) -> list[Note]:
    def share(source: str, target: str) -> float:
        return confusion[source].get(target, 0) / max(1, sum(confusion[source].values()))

    return [
        Note(
            f"the prompts of {first} and {second} are hard to tell apart: {swapped:.0%} go to the "
            "other. Give more typical prompts, or choose between them with route=.",
            "confusable",
            [first, second],
        )
        for first, second in combinations(confusion, 2)
        if (swapped := (share(first, second) + share(second, first)) / 2) >= CONFUSED_SHARE
    ]
