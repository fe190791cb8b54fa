"""Measures on held-out prompts how much of each expert a merge has kept."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.heap import limit_heap
from mediator_hf.options import USUAL_TOKENS, MergeOptions
from mediator_hf.prompts import Sample
from mediator_hf.repository.writer import RepositoryWriter

from .batches import PackedBatch, held_out_samples, packed_batch
from .context import Job

# Of the calibration tokens.
HELD_OUT_SHARE, EXACT_SHARE = 0.2, 0.125
# A fidelity that was asked for is aimed at, and checked, on this many times the tokens.
TARGET_FACTOR = 4
# A divergence this small, per token, is rounding noise.
NEGLIGIBLE = 1e-6
CHUNK = 32


@torch.no_grad()
def divergences(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """KL(teacher || student) at each position, on the CPU."""
    found = []
    for teacher, student in zip(
        teacher_logits.split(CHUNK), student_logits.split(CHUNK), strict=True
    ):
        teacher, student = teacher.float().log_softmax(-1), student.float().log_softmax(-1)
        found.append(-student.sub_(teacher).mul_(teacher.exp_()).nan_to_num_(nan=0.0).sum(-1))
    return torch.cat(found).cpu()


def divergence(teacher_logits: Tensor, student_logits: Tensor) -> float:
    return float(divergences(teacher_logits, student_logits).double().sum())


def measuring_tokens(options: MergeOptions, share: float) -> int:
    tokens = share * (options.calibration_tokens or USUAL_TOKENS)
    return max(1, round(tokens * (1 if options.fidelity is None else TARGET_FACTOR)))


def fidelity(merged_divergence: float, base_divergence: float) -> float:
    """100 is the expert itself and 0 is the base. Both divergences are per token."""
    if merged_divergence < NEGLIGIBLE:
        return 100.0
    return 100 * (1 - merged_divergence / max(base_divergence, NEGLIGIBLE))


@torch.no_grad()
def member_logits(job: Job, member: str, read: Reader, text: PackedBatch) -> Tensor:
    """The logits of some weights on a member's route, which hides the tokens that it never had."""
    limit_heap(job.pool.model_bytes)
    logits = text.logits(streamed_model(job.pool.config, read, job.device, short_rows=True))
    for start, stop in job.members[member].unknown_tokens:
        logits[:, start:stop] = -torch.inf
    return logits


def _reference(job: Job, expert: str, share: float) -> tuple[PackedBatch, Tensor, float]:
    """The held-out text, the expert's logits on it, and the base's divergence per token."""

    def measure() -> tuple[list[Sample], Tensor, float]:
        samples = held_out_samples(job, expert, measuring_tokens(job.options, share))
        text = packed_batch(job, samples)
        teacher = member_logits(job, expert, job.members[expert].read, text)
        base = member_logits(job, expert, job.pool.base.read, text)
        return samples, teacher, divergence(teacher, base) / len(teacher)

    samples, teacher, base_divergence = job.pieces.once(f"{expert}.held-out", measure)
    return packed_batch(job, samples), teacher.to(job.device), base_divergence


def held_out_fidelities(
    job: Job, writer: RepositoryWriter, exact: Collection[str]
) -> dict[str, float]:
    """The `exact` experts were stored as they are, so a few tokens show all there is to see."""

    def measure(expert: str) -> float:
        share = HELD_OUT_SHARE * (EXACT_SHARE if expert in exact else 1)
        text, teacher, base_divergence = _reference(job, expert, share)
        merged = member_logits(job, expert, partial(writer.weight, expert), text)
        return round(fidelity(divergence(teacher, merged) / len(teacher), base_divergence), 2)

    def measure_once(expert: str) -> float:
        return job.pieces.once(f"{expert}.fidelity", partial(measure, expert))

    experts = list(job.samples)
    measured = job.distributed.map(measure_once, experts, "Measuring fidelity")
    return dict(zip(experts, measured, strict=True))
