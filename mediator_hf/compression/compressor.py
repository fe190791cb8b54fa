"""Turn the experts' differences from a finished centre into deltas that fit a budget."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from statistics import fmean

from mediator_hf.job.context import Job
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME
from mediator_hf.progress import scale_stages, stage
from mediator_hf.repository.writer import RepositoryWriter

from .calibration.effort import LONG_DISTANCE
from .encoders.encoder import LEAST_GAIN, ExpertTensor, Pricing
from .expert import ExpertCompressor
from .finished_centre import FinishedCentre
from .planning.planner import (
    Candidate,
    CandidatesByTensor,
    Priority,
    error_without_deltas,
    lower_hull,
    plan,
)
from .planning.rescaling import NO_CORRECTION, ScaleCorrection
from .planning.survey import Survey, adapters_that_fit, likely_shares
from .planning.trial import Trial

# No factors are fitted to more than this many times an expert's likely share of their tensor.
LARGEST_SHARE = 1.8
# The base has no skill to lose, and the centre is a fair stand-in for it.
BASE_PRIORITY = 0.1
# A trial is short, so it moves an expert's priority by at most this factor.
MOST_LOSS_RATIO = 6.0

# This holds the chosen candidate, by expert and then by tensor.
Plan = dict[str, dict[str, Candidate]]
Corrections = dict[str, ScaleCorrection]


def layer_conflicts(experts: list[CandidatesByTensor], layers: list[list[str]]) -> list[float]:
    """Return each layer's share of the error of having no deltas, as a mean over the experts."""
    shares = []
    for by_tensor in filter(None, experts):
        total = error_without_deltas(by_tensor)
        free = {name: candidates[0] for name, candidates in by_tensor.items()}
        shares.append({name: free[name].error / total for name in free if not free[name].additive})
    return [
        sum(share.get(name, 0.0) for share in shares for name in names) / max(1, len(shares))
        for names in layers
    ]


class Compressor:
    """This calibrates each expert, prices every encoding of each tensor, plans, and writes.

    Afterwards, `kept` has the adapters that were stored as they are. If any expert was compressed,
    `conflicts` has each layer's share of the error that deltas remove.
    """

    def __init__(self, job: Job, writer: RepositoryWriter, fallback_blend: Collection[str]) -> None:
        self.job, self.writer, self.fallback_blend = job, writer, fallback_blend
        centre = FinishedCentre(writer.centre, job.pool.base)
        self.experts = {name: ExpertCompressor(job, name, centre) for name in job.experts}
        self.kept: Plan = {}
        self.conflicts: list[float] | None = None
        self.notes: list[Note] = []
        self.least_gain = LEAST_GAIN
        self.typical_bytes = fmean(
            [
                shape.numel() * job.pool.dtype.itemsize
                for shape in job.pool.shapes.values()
                if len(shape) > 1
            ]
        )

    def write_deltas(self, budget: int, exempts_adapters: bool = False) -> None:
        """Write all the experts' deltas in at most `budget` bytes, beside any exempt adapters."""
        with stage("survey"):
            names, title = list(self.experts), "Comparing with the centre"
            found = self.job.distributed.map(lambda name: self.experts[name].survey, names, title)
        surveys = dict(zip(names, found, strict=True))
        if exempts_adapters:
            self._keep_adapters(
                {n: surveys[n] for n in names if self._keeps_its_size(n, surveys[n])}, math.inf
            )
        budget -= self._keep_adapters({n: surveys[n] for n in names if n not in self.kept}, budget)
        to_compress = {
            name: survey
            for name, survey in surveys.items()
            if survey.exact and name not in self.kept
        }
        chosen: Plan = {}
        corrections: Corrections = {}
        if to_compress:
            self._share_out_calibration(to_compress)
            chosen, corrections = self.choose(likely_shares(to_compress), budget)
        chosen |= self.kept
        with stage("writing"):
            self.writer.write_deltas(
                lambda name: self.experts[name].deltas(
                    chosen.get(name, {}), corrections.get(name, NO_CORRECTION)
                )
            )

    def _keeps_its_size(self, name: str, survey: Survey) -> bool:
        """Return whether an expert needs deltas only where it was trained, as a centre may move."""
        return not any(map(self.job.experts[name].inherits, survey.exact))

    def _keep_adapters(self, surveys: Mapping[str, Survey], budget: float) -> int:
        """Put the adapters that fit uncompressed into `kept`, and return their bytes."""
        names = adapters_that_fit(surveys, budget, self.can_keep)
        for name in names:
            self.kept[name] = surveys[name].exact
            how = "fits the budget" if budget < math.inf else "is stored"
            text = (
                f"The adapter {name} {how} as it is, so it was neither calibrated nor compressed."
            )
            self.notes.append(Note(text, "kept_adapter", [name]))
        return sum(surveys[name].exact_bytes for name in names)

    def _share_out_calibration(self, names: Collection[str]) -> None:
        """Decide which of these experts are calibrated, and fit the progress bar to that work."""
        stand_ins = [name for name in self.fallback_blend if name in names]
        if BASE_NAME in names and stand_ins:
            # The router never chooses a base for which the experts answer.
            self.experts[BASE_NAME].calibration_source = self.experts[stand_ins[0]]
        experts = [self.experts[name] for name in names]
        # Before the survey, every fine-tune was taken for a long one.
        expected = sum(expert.cost_at(LONG_DISTANCE) for expert in experts)
        scale_stages(["calibration", "trial"], sum(expert.cost for expert in experts) / expected)

    def can_keep(self, adapters: list[str]) -> bool:
        """Return whether these adapters may all be stored as they are."""
        return self.can_run({name: self.experts[name].survey.exact for name in adapters})

    def can_run(self, chosen: Plan) -> bool:
        """Return whether the engine can run these deltas."""
        return True

    def choose(self, shares: Mapping[str, float], budget: int) -> tuple[Plan, Corrections]:
        """Return a plan and the scale corrections for the experts that `shares` names.

        `shares` is a guess at each one's part of the budget, which limits how far tensors are
        fitted. A first plan is tried on each expert's prompts, and what it really loses steers the
        second.
        """
        hulls = self.all_hulls({name: share * budget for name, share in shares.items()})
        priorities, corrections = {BASE_NAME: Priority(BASE_PRIORITY)}, {}
        first = self.plan(hulls, budget, priorities)
        tried = [name for name in shares if self.experts[name].has_prompts]
        with stage("trial"):
            outcomes = self.job.distributed.map(
                lambda name: self.job.cache.get_or_compute(
                    f"{name}.trial", lambda: Trial(self.experts[name]).run(first[name])
                ),
                tried,
                "Trying the plan",
                [shares[name] for name in tried],
            )
        for name, (corrections[name], loss, _) in zip(tried, outcomes, strict=True):
            # Predictions are too hopeful for some experts, which should then get more.
            weight, loss_ratio = Priority.measured(hulls[name], first[name], loss)
            priorities[name] = Priority(
                max(weight, 1 / MOST_LOSS_RATIO), min(loss_ratio, MOST_LOSS_RATIO)
            )
        return self.plan(hulls, budget, priorities), corrections

    def all_hulls(self, likely_bytes: Mapping[str, float]) -> dict[str, CandidatesByTensor]:
        """Calibrate and price each of these experts, and return the candidates worth choosing."""
        names = list(likely_bytes)
        with stage("calibration"):
            hulls = self.job.distributed.map(
                lambda name: self.hulls(name, likely_bytes[name]),
                names,
                "Calibrating",
                [self.experts[name].cost for name in names],
            )
        self.conflicts = layer_conflicts(hulls, self.job.layout.layers)
        return dict(zip(names, hulls, strict=True))

    def pricing(self, likely_bytes: float, tensor: ExpertTensor) -> Pricing:
        """Return the limits for pricing one tensor of an expert that may get `likely_bytes`."""
        # Small matrices, such as grouped keys and values, earn more than their share.
        size = max(tensor.whole_bytes, self.typical_bytes)
        most = LARGEST_SHARE * likely_bytes / self.job.pool.model_bytes * size
        return Pricing(tensor, most, self.least_gain)

    def candidates(self, name: str, likely_bytes: float) -> dict[str, list[Candidate]]:
        """Return every way to store each of an expert's deltas, by tensor."""
        return self.experts[name].candidates(partial(self.pricing, likely_bytes))

    def hulls(self, name: str, likely_bytes: float) -> CandidatesByTensor:
        """Return those of an expert's candidates that a plan could choose, by tensor."""
        found = self.candidates(name, likely_bytes)
        return {tensor: lower_hull(candidates) for tensor, candidates in found.items()}

    def plan(
        self,
        hulls: Mapping[str, CandidatesByTensor],
        budget: int,
        priorities: Mapping[str, Priority],
    ) -> Plan:
        """Choose one candidate for each tensor, within the budget."""
        return plan(hulls, budget, self.least_gain / self.job.pool.model_bytes, priorities)
