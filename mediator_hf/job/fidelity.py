"""Measure on held-out prompts how much of each expert a merge has kept."""

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.heap import limit_heap
from mediator_hf.options import USUAL_TOKENS, MergeOptions
from mediator_hf.repository.writer import RepositoryWriter

from .batches import PackedBatch, held_out_samples, packed_batch
from .context import Job

# These shares of the calibration tokens are measured on.
HELD_OUT_SHARE, EXACT_SHARE = 0.2, 0.125
# A fidelity that was asked for is aimed at, and checked, on this many times the tokens.
TARGET_FACTOR = 4
# A divergence this small, per token, is rounding noise.
NEGLIGIBLE = 1e-6
CHUNK = 32
MOST_EXACT = 16


@torch.no_grad()
def divergences(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """Return KL(teacher || student) as [positions] on the CPU, from [positions, vocabulary]."""
    found = []
    for teacher, student in zip(
        teacher_logits.split(CHUNK), student_logits.split(CHUNK), strict=True
    ):
        teacher, student = teacher.float().log_softmax(-1), student.float().log_softmax(-1)
        found.append(-student.sub_(teacher).mul_(teacher.exp_()).nan_to_num_(nan=0.0).sum(-1))
    return torch.cat(found).cpu()


def divergence(teacher_logits: Tensor, student_logits: Tensor) -> float:
    """Return the sum of the `divergences` over all positions."""
    return float(divergences(teacher_logits, student_logits).double().sum())


def measuring_tokens(options: MergeOptions, share: float) -> int:
    """Return the tokens to measure on: `share` of calibration's, or more to reach a fidelity."""
    tokens = share * (options.calibration_tokens or USUAL_TOKENS)
    return max(1, round(tokens * (1 if options.fidelity is None else TARGET_FACTOR)))


def fidelity(merged_divergence: float, base_divergence: float) -> float:
    """Return 100 for the expert itself and 0 for the base. Both divergences are per token."""
    if merged_divergence < NEGLIGIBLE:
        return 100.0
    return 100 * (1 - merged_divergence / max(base_divergence, NEGLIGIBLE))


@torch.no_grad()
def expert_logits(job: Job, expert: str, read: Reader, text: PackedBatch) -> Tensor:
    """Return the logits, [scored positions, vocabulary], of the weights that `read` gives.

    Tokens that the expert never had are hidden, as they are on its route.
    """
    limit_heap(job.pool.model_bytes)
    logits = text.logits(streamed_model(job.pool.config, read, job.device, short_rows=True))
    for start, stop in job.experts[expert].unknown_tokens:
        logits[:, start:stop] = -torch.inf
    return logits


def held_out_fidelities(
    job: Job, writer: RepositoryWriter, exact: Collection[str]
) -> dict[str, float]:
    """Return the fidelity of each expert that has prompts, as `writer` has stored it.

    The `exact` experts were stored as they are, so a few tokens of the first few show all there is
    to see, which is rounding.
    """

    def measure(expert: str) -> float:
        share = HELD_OUT_SHARE * (EXACT_SHARE if expert in exact else 1)
        samples = held_out_samples(job, expert, measuring_tokens(job.options, share))
        logits = partial(expert_logits, job, expert, text=packed_batch(job, samples))
        teacher = logits(job.experts[expert].read)
        base, merged = (
            divergence(teacher, logits(read)) / len(teacher)
            for read in (job.pool.base.read, partial(writer.weight, expert))
        )
        return round(fidelity(merged, base), 2)

    def measure_once(expert: str) -> float:
        return job.cache.get_or_compute(f"{expert}.fidelity", partial(measure, expert))

    skipped = set([name for name in job.private_samples if name in exact][MOST_EXACT:])
    experts = [name for name in job.private_samples if name not in skipped]
    measured = job.distributed.map(measure_once, experts, "Measuring fidelity")
    return dict(zip(experts, measured, strict=True))
