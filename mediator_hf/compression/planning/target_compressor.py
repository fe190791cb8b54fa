"""Plan only the deltas that another engine runs exactly."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, cached_property

from mediator_hf.checkpoints import meta_model
from mediator_hf.compression.compressor import Compressor, Plan
from mediator_hf.compression.encoders import LOW_RANK
from mediator_hf.compression.encoders.encoder import ExpertTensor, Pricing
from mediator_hf.job.context import Job
from mediator_hf.repository.writer import RepositoryWriter
from mediator_hf.runtime.errors import OptionError

from .fidelity_search import FidelitySearch
from .planner import CandidatesByTensor, Priority, lower_hull
from .targets import TARGETS, Blends, Ranks


class TargetCompressor(Compressor):
    """This plans low-rank deltas only, within the limits of the engine that is the target.

    When an expert is added to a merge, `fixed` has the ranks of those that are in it already.
    """

    def __init__(
        self, job: Job, writer: RepositoryWriter, blends: Blends, fixed: Ranks | None = None
    ) -> None:
        super().__init__(job, writer, blends)
        self.target, self.fixed = TARGETS[str(job.options.target)], fixed or {}
        limits = (job.options.max_rank, *self.target.slot_ranks[-1:], sys.maxsize)
        self.max_rank = min(filter(None, limits))

    @cached_property
    def adaptable(self) -> set[str]:
        """Return the names of the tensors that the engine's adapters reach."""
        return self.target.adaptable(meta_model(self.job.pool.config))

    def can_blend(self, chosen: Plan) -> bool:
        runs = all(
            candidate.encoding in LOW_RANK
            and name in self.adaptable
            and candidate.setting <= self.max_rank
            for by_tensor in chosen.values()
            for name, candidate in by_tensor.items()
            if candidate.encoding
        )
        return runs and self._blend_rank(chosen) <= max(self.target.slot_ranks, default=sys.maxsize)

    def pricing(self, likely_bytes: float, tensor: ExpertTensor) -> Pricing:
        max_rank = self.max_rank if tensor.name in self.adaptable else 0
        return replace(super().pricing(likely_bytes, tensor), max_rank=max_rank)

    def hulls(self, name: str, likely_bytes: float) -> CandidatesByTensor:
        """Return every candidate that the engine runs. Their hull depends on the rank's limit."""
        runnable = {}
        for tensor, (free, *others) in self.candidates(name, likely_bytes).items():
            runnable[tensor] = [free]
            if tensor in self.adaptable:
                runnable[tensor] += [other for other in others if other.encoding in LOW_RANK]
        return runnable

    def plan(
        self,
        hulls: Mapping[str, CandidatesByTensor],
        budget: int,
        priorities: Mapping[str, Priority],
    ) -> Plan:
        """Plan for the engine's smallest slot that loses about as little as its largest does."""

        @cache
        def up_to(rank: int, slot: int | None = None) -> Plan:
            limited = {name: self._limited(name, hulls[name], rank, slot) for name in hulls}
            return Compressor.plan(self, limited, budget, priorities)

        def for_slot(slot: int) -> Plan:
            if self.fixed:
                return up_to(self.max_rank, slot)
            # The engine pads every matrix to the slot's rank, so one limit serves them all.
            ranks = range(1, min(slot, self.max_rank) + 1)
            return up_to(bisect_right(ranks, slot, key=lambda rank: self._blend_rank(up_to(rank))))

        def loss(name: str, chosen: Plan) -> float:
            return priorities.get(name, Priority()).loss(hulls[name], chosen[name])

        if not (slots := self.target.slot_ranks):
            return up_to(self.max_rank)
        if self.fixed:
            self._require_room(hulls, slots[-1])
        best = for_slot(slots[-1])
        if self.job.options.max_rank:
            return best
        kept_rank = self._blend_rank({}) if self.kept else 0
        for chosen in (for_slot(slot) for slot in slots if slot >= kept_rank):
            extra = max(loss(name, chosen) - loss(name, best) for name in hulls)
            if extra <= self.slot_tolerance and _kept(chosen) >= _kept(best):
                return chosen
        return best

    def _limited(
        self, expert: str, by_tensor: CandidatesByTensor, rank: int, slot: int | None
    ) -> CandidatesByTensor:
        """Return the hulls of the candidates that have at most this rank and fit the slot."""
        limited = {}
        for name, candidates in by_tensor.items():
            fitting = [
                candidate
                for candidate in candidates
                if candidate.setting <= rank and self._fits(expert, name, candidate.setting, slot)
            ]
            limited[name] = lower_hull(fitting)
        return limited

    def _require_room(self, experts: Iterable[str], slot: int) -> None:
        tensors = self.adaptable & self.job.layout.parts.keys()
        if not any(self._fits(expert, name, 1, slot) for expert in experts for name in tensors):
            raise OptionError(
                f"the other experts fill {self.target.title}'s largest slot; merge them all again"
            )

    def _fits(self, expert: str, name: str, rank: int, slot: int | None) -> bool:
        """Return whether the experts that are there already leave room for this rank."""
        if slot is None or not rank:
            return True
        ranks = {other: by_tensor.get(name, 0) for other, by_tensor in self.fixed.items()}
        return self.blends.matrix_rank(ranks | {expert: rank}) <= slot

    def _blend_rank(self, chosen: Plan) -> int:
        """Return the rank that a slot needs for these deltas, with the kept and the fixed ones."""
        ranks = dict(self.fixed)
        for expert, by_tensor in (self.kept | chosen).items():
            ranks[expert] = {name: candidate.setting for name, candidate in by_tensor.items()}
        return self.blends.rank(ranks)


class TargetFidelitySearch(TargetCompressor, FidelitySearch):
    """This finds the smallest deltas that an engine runs and that keep a fidelity."""


def compressor_for(
    job: Job, writer: RepositoryWriter, blends: Blends, fixed: Ranks | None = None
) -> Compressor:
    """Return the kind of compressor that the job's options ask for."""
    searches = job.options.fidelity is not None
    if job.options.target:
        return (TargetFidelitySearch if searches else TargetCompressor)(job, writer, blends, fixed)
    return (FidelitySearch if searches else Compressor)(job, writer, blends)


def _kept(chosen: Plan) -> int:
    """Return how many matrices of adapters stay exactly as they were trained."""
    return sum(candidate.keep for by_tensor in chosen.values() for candidate in by_tensor.values())
