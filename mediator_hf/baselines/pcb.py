"""PCB (Du et al., 2024) weighs each entry by its size and its agreement with other experts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.model.streaming import streamed_model
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import USUAL_TOKENS, MergeOptions
from mediator_hf.progress import stage
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.shards import part_files, write_shards
from mediator_hf.runtime.errors import OptionError

from .static import StaticRecipe, task_vectors, with_buffers, write_static
from .training import response_loss, rounds, while_falling

# The share of each expert's entries that is kept, and the share that is clipped at either end.
DENSITY, TAIL = 0.1, 1e-4
TINY = 1e-12
SCALES = (0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0, 2.2)
# Quantiles are over a whole model. They are taken from this many entries, to spare memory.
SAMPLED_ENTRIES = 4_000_000


def min_max(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clamp `values` to the range from `low` to `high`, and scale that range to 0 to 1."""
    # A model that did not move has no range.
    return (values.clamp(low, high) - low) / (high - low).clamp(min=torch.finfo().tiny)


def quantile(values: Tensor, share: float) -> Tensor:
    """Return the quantile of each row of `values` [experts, entries], shaped [experts, 1]."""
    rank = min(int(share * values.shape[1]) + 1, values.shape[1])
    return values.kthvalue(rank, keepdim=True).values


@dataclass
class Balance:
    """PCB's formulas, for flat task vectors [experts, entries].

    `low` and `high`, each shaped [experts, 1], bound the sizes of each expert's entries.
    """

    low: Tensor
    high: Tensor

    def scores(self, vectors: Tensor) -> Tensor:
        """Return exp(n · N(|τi|)²) · tanh(τi · Σ τj), where N is `min_max` and n counts experts.

        It is divided by exp(n) against overflow, which the scaling in `merge` cancels.
        """
        within = (len(vectors) * (min_max(vectors.abs(), self.low, self.high) ** 2 - 1)).exp()
        return within * (vectors * vectors.sum(0)).tanh()

    def merge(self, vectors: Tensor, cut: Tensor, top: Tensor) -> Tensor:
        """Return the merged task vector [entries] at λ = 1. Scores up to `cut` count as 0."""
        shares = min_max(self.scores(vectors), cut, top)
        clipped = vectors.sign() * vectors.abs().clamp(self.low, self.high)
        return (shares * clipped).sum(0) / shares.sum(0).clamp(min=TINY)


def merged_vectors(job: Job) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter's name, and its merged task vector at λ = 1."""

    def flat() -> Iterator[Tensor]:
        for name in job.layout.parts:
            yield task_vectors(job, name)[1].view(len(job.pool.experts), -1)

    share = SAMPLED_ENTRIES / sum(job.pool.shapes[name].numel() for name in job.layout.parts)
    generator = torch.Generator().manual_seed(job.options.seed)

    def sampled(vectors: Tensor) -> Tensor:
        size = vectors.shape[1]
        if share >= 1:
            return vectors
        return vectors[:, torch.randint(size, (math.ceil(share * size),), generator=generator)]

    sample = torch.cat([sampled(vectors) for vectors in flat()], 1)
    balance = Balance(quantile(sample.abs(), TAIL), quantile(sample.abs(), 1 - TAIL))
    cut = quantile(balance.scores(sample), 1 - (job.options.density or DENSITY))
    top = torch.stack([balance.scores(vectors).amax(1, keepdim=True) for vectors in flat()]).amax(0)
    for name, vectors in zip(job.layout.parts, flat(), strict=True):
        yield name, balance.merge(vectors, cut, top).view(job.pool.shapes[name])


def best_scale(loss: Callable[[float], float]) -> float:
    """Walk up the scales until the loss stops falling."""
    return max(while_falling(SCALES, loss), default=SCALES[0])


class Pcb(StaticRecipe):
    """Balanced task vectors, added to the base at the scale with the lowest response loss."""

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        sizes, experts = Sizes.of(metadata), len(options.experts)
        tokens = 0
        if options.scale is None:
            tokens = (options.calibration_tokens or USUAL_TOKENS) * experts
        return {
            "balance": sizes.reading(60 * experts),
            "search": sizes.forward(tokens) * (len(SCALES) / 2),
            "weights": sizes.reading(5),
        }

    def run(self, report: Report) -> None:
        job = self.job
        if job.options.scale is None and not job.examples:
            raise OptionError("pcb searches for its scale on prompts: give --prompts, or --scale")
        with job.timed("balance"), stage("balance", "Balancing"):
            write_shards(job.scratch, "pcb", merged_vectors(job))
        vectors = TensorFiles(part_files(job.scratch, "pcb"))

        def merged(scale: float) -> Callable[[str], Tensor]:
            return lambda name: (
                job.read(job.pool.base, name) + scale * vectors.read(name).to(job.device)
            )

        def loss(scale: float) -> float:
            read = with_buffers(job, merged(scale))
            model = streamed_model(job.pool.config, read, job.device, job.cache_bytes)
            return fmean(float(response_loss(model, batch, job)) for batch in batches)

        if (chosen := job.options.scale) is None:
            with job.timed("search"), stage("search", "Searching for the scale"):
                batches = rounds(job, responses=True)
                chosen = best_scale(loss)
            report.add_notes(Note(f"The search chose the scale {chosen}.", "search"))
        write_static(job, merged(chosen))
