"""Measures on held-out prompts how much of each expert a merge has kept."""

from functools import partial

import torch
from torch import Tensor

from mediator_hf.checkpoints.streaming import Reader, streamed_model
from mediator_hf.repository.writer import RepositoryWriter

from .batches import PackedBatch, packed_batch, split_samples
from .context import Job

# Of the calibration tokens.
HELD_OUT_SHARE = 0.2
# A divergence this small, per token, is rounding noise.
NEGLIGIBLE = 1e-6
CHUNK = 64


def divergence(teacher_logits: Tensor, student_logits: Tensor) -> float:
    """KL(teacher || student), summed over positions."""
    total = 0.0
    for teacher, student in zip(
        teacher_logits.split(CHUNK), student_logits.split(CHUNK), strict=True
    ):
        teacher, student = teacher.float().log_softmax(-1), student.float().log_softmax(-1)
        total += float((teacher.exp() * (teacher - student)).nan_to_num(nan=0.0).sum())
    return total


def fidelity(merged_divergence: float, base_divergence: float) -> float:
    """100 is the expert itself and 0 is the base. Both divergences are per token."""
    if merged_divergence < NEGLIGIBLE:
        return 100.0
    return 100 * (1 - merged_divergence / max(base_divergence, NEGLIGIBLE))


@torch.no_grad()
def member_logits(job: Job, member: str, read: Reader, text: PackedBatch) -> Tensor:
    """The logits of some weights on a member's route, which hides the tokens that it never had."""
    logits = text.logits(streamed_model(job.pool.config, read, job.device))
    for start, stop in job.members[member].unknown_tokens:
        logits[:, start:stop] = -torch.inf
    return logits


class FidelityScorer:
    """Keeps each expert's held-out logits in the scratch folder, to compare other weights with."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def _reference(self, expert: str) -> tuple[PackedBatch, Tensor, float]:
        job, path = self.job, self.job.scratch / f"{expert}.held-out"
        if not path.exists():
            checkpoint, (_, samples) = job.members[expert], split_samples(job, expert)
            tokens = round(job.options.calibration_tokens * HELD_OUT_SHARE)
            held_out = packed_batch(job, checkpoint, samples, tokens)
            teacher = member_logits(job, expert, checkpoint.read, held_out)
            base = member_logits(job, expert, job.pool.base.read, held_out)
            torch.save((vars(held_out), teacher, divergence(teacher, base) / len(teacher)), path)
        fields, teacher, base_divergence = torch.load(path, job.device, mmap=True)
        return PackedBatch(**fields), teacher, base_divergence

    def base_divergence(self, expert: str) -> float:
        """How far the base is from the expert, per token: the whole of what there is to keep."""
        return self._reference(expert)[2]

    def divergence(self, expert: str, read: Reader) -> float:
        held_out, teacher, _ = self._reference(expert)
        return divergence(teacher, member_logits(self.job, expert, read, held_out)) / len(teacher)

    def fidelities(self, writer: RepositoryWriter) -> dict[str, float]:
        def measure(expert: str) -> float:
            merged = self.divergence(expert, partial(writer.weight, expert))
            return round(fidelity(merged, self.base_divergence(expert)), 2)

        experts = list(self.job.samples)
        title = "Measuring fidelity" if experts else None
        return dict(zip(experts, self.job.distributed.map(measure, experts, title), strict=True))
