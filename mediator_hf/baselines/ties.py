"""TIES (Yadav et al., 2023) trims task vectors, elects a sign, and averages what agrees."""

import torch
from torch import Tensor

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.job.work import Sizes, Work
from mediator_hf.options import MergeOptions
from mediator_hf.recipes.formulas import largest
from mediator_hf.repository.report.report import Report

from .static import StaticRecipe, task_vectors, write_static

DENSITY, SCALE = 0.2, 1.0


def ties(vectors: Tensor, density: float) -> Tensor:
    """Merge one tensor's task vectors [experts, *shape], keeping `density` of each.

    The number of entries that is kept, and the outcome of a tied vote, are as in mergekit.
    """
    size = vectors[0].numel()
    share = max(1, int(density * size)) / size
    trimmed = [vector * largest(vector.abs(), share) for vector in vectors]
    elected = torch.where(sum(trimmed[1:], trimmed[0]) >= 0, 1.0, -1.0)
    total, voters = torch.zeros_like(elected), torch.zeros_like(elected)
    for vector in trimmed:
        agreeing = vector.mul_(elected).clamp_(min=0)
        total += agreeing
        voters += agreeing.sign_()
    return elected * total / voters.clamp(min=1)


class Ties(StaticRecipe):
    """The base, plus the scaled TIES merge of each tensor's task vectors."""

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        return {"weights": Sizes.of(metadata).reading(3 + 40 * len(options.experts))}

    def run(self, report: Report) -> None:
        job = self.job
        scale, density = job.options.scale or SCALE, job.options.density or DENSITY

        def merged(name: str) -> Tensor:
            base, vectors = task_vectors(job, name)
            return base + scale * ties(vectors, density)

        write_static(job, merged)
