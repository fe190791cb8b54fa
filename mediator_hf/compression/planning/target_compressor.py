"""Plans only the deltas that another engine runs exactly."""

import sys
from bisect import bisect_right
from collections.abc import Mapping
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
    """`fixed` has the ranks of the experts that are in the model already."""

    def __init__(
        self, job: Job, writer: RepositoryWriter, blends: Blends, fixed: Ranks | None = None
    ) -> None:
        super().__init__(job, writer, blends)
        self.target, self.fixed = TARGETS[str(job.options.target)], fixed or {}
        limits = (job.options.max_rank, *self.target.slot_ranks[-1:], sys.maxsize)
        self.max_rank = min(filter(None, limits))

    @cached_property
    def adaptable(self) -> set[str]:
        return self.target.adaptable(meta_model(self.job.pool.config))

    def can_blend(self, chosen: Plan) -> bool:
        runs = all(
            own.encoding in LOW_RANK and name in self.adaptable and own.setting <= self.max_rank
            for by_tensor in chosen.values()
            for name, own in by_tensor.items()
            if own.encoding
        )
        return runs and self._blend_rank(chosen) <= max(self.target.slot_ranks, default=sys.maxsize)

    def pricing(self, likely_bytes: float, tensor: ExpertTensor) -> Pricing:
        max_rank = self.max_rank if tensor.name in self.adaptable else 0
        return replace(super().pricing(likely_bytes, tensor), max_rank=max_rank)

    def hulls(self, name: str, likely_bytes: float) -> CandidatesByTensor:
        """Every candidate that the engine runs, since the hull depends on the limit on rank."""
        return {
            tensor: own[:1]
            + [c for c in own if c.encoding in LOW_RANK and tensor in self.adaptable]
            for tensor, own in self.candidates(name, likely_bytes).items()
        }

    def plan(
        self,
        hulls: Mapping[str, CandidatesByTensor],
        budget: int,
        priorities: Mapping[str, Priority],
    ) -> Plan:
        @cache
        def up_to(rank: int, slot: int | None = None) -> Plan:
            limited = {
                member: {
                    name: lower_hull(
                        [
                            c
                            for c in candidates
                            if c.setting <= rank and self._fits(member, name, c.setting, slot)
                        ]
                    )
                    for name, candidates in by_tensor.items()
                }
                for member, by_tensor in hulls.items()
            }
            return Compressor.plan(self, limited, budget, priorities)

        def for_slot(slot: int) -> Plan:
            """The engine pads every matrix to the slot's rank, so one limit serves them all."""
            if self.fixed:
                return up_to(self.max_rank, slot)
            ranks = range(1, min(slot, self.max_rank) + 1)
            return up_to(bisect_right(ranks, slot, key=lambda rank: self._blend_rank(up_to(rank))))

        def losses(chosen: Plan) -> list[float]:
            return [priorities.get(m, Priority()).loss(hulls[m], chosen[m]) for m in hulls]

        if not (slots := self.target.slot_ranks):
            return up_to(self.max_rank)
        best = for_slot(slots[-1])
        if self.fixed and not any(
            self._fits(m, n, 1, slots[-1])
            for m in hulls
            for n in self.adaptable & self.job.layout.parts.keys()
        ):
            raise OptionError(
                f"the other experts fill {self.target.title}'s largest slot; merge them all again"
            )
        kept_rank = self._blend_rank({}) if self.kept else 0
        for slot in () if self.job.options.max_rank else [s for s in slots if s >= kept_rank]:
            chosen = for_slot(slot)
            extra = max(
                own - least for own, least in zip(losses(chosen), losses(best), strict=True)
            )
            if extra <= self.slot_tolerance and _kept(chosen) >= _kept(best):
                return chosen
        return best

    def _fits(self, member: str, name: str, rank: int, slot: int | None) -> bool:
        """Whether the experts that are there already leave room for this rank."""
        if slot is None or not rank:
            return True
        ranks = {expert: own.get(name, 0) for expert, own in self.fixed.items()}
        return self.blends.matrix_rank(ranks | {member: rank}) <= slot

    def _blend_rank(self, chosen: Plan) -> int:
        every = self.kept | chosen
        ranks = {m: {name: c.setting for name, c in own.items()} for m, own in every.items()}
        return self.blends.rank({**self.fixed, **ranks})


class TargetFidelitySearch(TargetCompressor, FidelitySearch):
    """The smallest such deltas that keep a fidelity."""


def compressor_for(
    job: Job, writer: RepositoryWriter, blends: Blends, fixed: Ranks | None = None
) -> Compressor:
    """The one that the job's options ask for."""
    searches = job.options.fidelity is not None
    if job.options.target:
        return (TargetFidelitySearch if searches else TargetCompressor)(job, writer, blends, fixed)
    return (FidelitySearch if searches else Compressor)(job, writer, blends)


def _kept(chosen: Plan) -> int:
    """How many matrices of adapters stay exactly as they were trained."""
    return sum(candidate.keep for own in chosen.values() for candidate in own.values())
