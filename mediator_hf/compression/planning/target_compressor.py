"""Plan only the deltas that another engine runs exactly."""

import sys
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from mediator_hf.checkpoints import meta_model
from mediator_hf.compression.compressor import Compressor, Plan
from mediator_hf.compression.encoders import LOW_RANK
from mediator_hf.compression.encoders.encoder import ExpertTensor, Pricing
from mediator_hf.job.context import Job
from mediator_hf.repository.writer import RepositoryWriter

from .fidelity_search import FidelitySearch
from .planner import Candidate, CandidatesByTensor, lower_hull
from .targets import TARGETS


class TargetCompressor(Compressor):
    """This plans deltas only for the tensors that the target engine reaches.

    They are low rank if the engine takes nothing else, or if the options have a `max_rank`.
    """

    def __init__(self, job: Job, writer: RepositoryWriter, fallback_blend: Collection[str]) -> None:
        super().__init__(job, writer, fallback_blend)
        self.target, self.max_rank = TARGETS[str(job.options.target)], job.options.max_rank
        if self.target.is_low_rank:
            self.max_rank = self.max_rank or sys.maxsize

    @cached_property
    def adaptable(self) -> set[str]:
        """Return the names of the tensors to which the engine can add deltas."""
        return self.target.adaptable(meta_model(self.job.pool.config))

    def _runs(self, name: str, candidate: Candidate) -> bool:
        if not candidate.encoding:
            return True
        if self.max_rank is None:
            return name in self.adaptable
        is_low_rank = candidate.encoding in LOW_RANK and candidate.setting <= self.max_rank
        return is_low_rank and name in self.adaptable

    def can_run(self, chosen: Plan) -> bool:
        return all(self._runs(*pair) for by_tensor in chosen.values() for pair in by_tensor.items())

    def pricing(self, likely_bytes: float, tensor: ExpertTensor) -> Pricing:
        max_rank = self.max_rank if tensor.name in self.adaptable else 0
        return replace(super().pricing(likely_bytes, tensor), max_rank=max_rank)

    def hulls(self, name: str, likely_bytes: float) -> CandidatesByTensor:
        """Return the hulls of the candidates that the engine runs."""
        return {
            tensor: lower_hull([each for each in candidates if self._runs(tensor, each)])
            for tensor, candidates in self.candidates(name, likely_bytes).items()
        }


class TargetFidelitySearch(TargetCompressor, FidelitySearch):
    """This finds the smallest deltas that an engine runs and that keep a fidelity."""


def compressor_for(
    job: Job, writer: RepositoryWriter, fallback_blend: Collection[str]
) -> Compressor:
    """Return the kind of compressor that the job's options ask for."""
    searches = job.options.fidelity is not None
    if job.options.target:
        return (TargetFidelitySearch if searches else TargetCompressor)(job, writer, fallback_blend)
    return (FidelitySearch if searches else Compressor)(job, writer, fallback_blend)
