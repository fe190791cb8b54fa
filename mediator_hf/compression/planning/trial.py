"""Run a plan on an expert's prompts, to correct its scale and to see what it really loses."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.compression.expert import SMALLEST_DIVERGENCE, Choice, ExpertCompressor
from mediator_hf.job.batches import packed_batch
from mediator_hf.job.fidelity import divergences, expert_logits
from mediator_hf.progress import counter, part
from mediator_hf.repository.writer import with_delta

from .rescaling import PROBES, ScaleCorrection, fit_correction

# Fitting the grids that a plan has chosen takes this share of a trial's time.
FITTING_SHARE = 0.5
# This many positions, about the length of a response, count as one draw.
NEIGHBOURS = 32


class Outcome(NamedTuple):
    """This gives the share of its fidelity that an expert loses, once it has the `correction`."""

    correction: ScaleCorrection
    loss: float
    standard_error: float


def ratio_and_error(lost: Tensor, whole: Tensor) -> tuple[float, float]:
    """Return the ratio of the sums of two divergences, [positions], and its standard error."""
    ratio = float(lost.sum() / whole.sum())
    deviations = torch.stack([draw.sum() for draw in (lost - ratio * whole).split(NEIGHBOURS)])
    return ratio, float(deviations.norm() / whole.sum())


class Trial:
    """This measures plans for one expert.

    A loss is a share of the expert's divergence from the centre, as the planner's is. With
    `against_base` it is a share of that from the base, as a fidelity is.
    """

    def __init__(self, expert: ExpertCompressor, against_base: bool = False) -> None:
        self.expert, job = expert, expert.job
        self.against_base = against_base
        text = packed_batch(job, expert.samples[1])
        self.logits = partial(expert_logits, job, expert.name, text=text)

    @cached_property
    def teacher(self) -> Tensor:
        """Return the uncompressed expert's logits, [positions, vocabulary]."""
        return self.logits(self.expert.job.experts[self.expert.name].read)

    @cached_property
    def whole(self) -> Tensor:
        """Return the divergence that there is to remove, shaped [positions]."""
        if not self.against_base:
            return torch.full([len(self.teacher)], self.expert.calibrated.divergence)
        found = divergences(self.teacher, self.logits(self.expert.job.pool.base.read))
        return found + max(0.0, SMALLEST_DIVERGENCE - float(found.mean()))

    def _weight(self, chosen: Choice, correction: ScaleCorrection, name: str) -> Tensor:
        expert, centre = self.expert, self.expert.centre.read(name)
        if name not in chosen or not chosen[name].encoding:
            return centre
        return with_delta(centre, expert.delta(name, chosen[name], correction), expert.job.device)

    def run(self, chosen: Choice) -> Outcome:
        """Fit the correction for the chosen candidates, and measure their loss with it."""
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
