"""Runs a plan on a member's own text, to correct its scale and to see what it really loses."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.compression.expert import SMALLEST_DIVERGENCE, Choice, ExpertCompressor
from mediator_hf.job.batches import packed_batch
from mediator_hf.job.fidelity import divergences, member_logits
from mediator_hf.progress import counter, part
from mediator_hf.repository.writer import with_delta

from .rescaling import PROBES, ScaleCorrection, fit_correction

# Of a trial's time, for fitting the grids that its plan has chosen.
FITTING_SHARE = 0.5
# About the length of a response.
NEIGHBOURS = 32


class Outcome(NamedTuple):
    """`loss` is the share of its fidelity that the member loses, with the `correction`."""

    correction: ScaleCorrection
    loss: float
    standard_error: float


def ratio_and_error(lost: Tensor, whole: Tensor) -> tuple[float, float]:
    """The ratio of the sums, and its standard error. Neighbouring positions count as one draw."""
    ratio = float(lost.sum() / whole.sum())
    deviations = torch.stack([own.sum() for own in (lost - ratio * whole).split(NEIGHBOURS)])
    return ratio, float(deviations.norm() / whole.sum())


class Trial:
    """The loss is against the centre, like the planner's, unless it is `against_base`."""

    def __init__(self, member: ExpertCompressor, against_base: bool = False) -> None:
        self.expert, job = member, member.job
        self.against_base = against_base
        text = packed_batch(job, member.samples[1])
        self.logits = partial(member_logits, job, member.name, text=text)

    @cached_property
    def teacher(self) -> Tensor:
        return self.logits(self.expert.job.members[self.expert.name].read)

    @cached_property
    def whole(self) -> Tensor:
        """At each position, the divergence that there is to remove."""
        if not self.against_base:
            return torch.full([len(self.teacher)], self.expert.calibrated[1])
        found = divergences(self.teacher, self.logits(self.expert.job.pool.base.read))
        return found + max(0.0, SMALLEST_DIVERGENCE - float(found.mean()))

    def _weight(self, chosen: Choice, correction: ScaleCorrection, name: str) -> Tensor:
        member, centre = self.expert, self.expert.read_centre(name)
        if name not in chosen or not chosen[name].encoding:
            return centre
        return with_delta(centre, member.delta(name, chosen[name], correction), member.job.device)

    def run(self, chosen: Choice) -> Outcome:
        with part(0, FITTING_SHARE, f"Fitting the deltas of {self.expert.name}"):
            self.expert.fit(chosen)
        with part(FITTING_SHARE, 1, f"Trying the deltas of {self.expert.name}"):
            advance = counter(len(PROBES) + 2)

            def student(correction: ScaleCorrection) -> Tensor:
                advance()
                return self.logits(partial(self._weight, chosen, correction))

            correction, logits = fit_correction(self.teacher, student)
            return Outcome(
                correction, *ratio_and_error(divergences(self.teacher, logits), self.whole)
            )
