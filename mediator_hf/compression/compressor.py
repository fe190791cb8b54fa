"""Turns the members' differences from a finished centre into deltas that fit a budget."""

from collections.abc import Mapping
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
from .planning.planner import (
    Candidate,
    CandidatesByTensor,
    Priority,
    error_without_deltas,
    lower_hull,
    plan,
)
from .planning.rescaling import NO_CORRECTION, ScaleCorrection
from .planning.survey import adapters_that_fit, likely_shares
from .planning.targets import Blends
from .planning.trial import Trial

# No factors are fitted to more than this many times a member's likely share of their tensor.
LARGEST_SHARE = 1.8
# The base has no skill to lose, and the centre is a fair stand-in for it.
BASE_PRIORITY = 0.1
# A trial is short, so it moves an expert's priority by at most this factor.
MOST_LOSS_RATIO = 6.0
# An engine's smaller slot is preferred while it loses an expert at most this share of its fidelity.
SLOT_TOLERANCE = 0.005

# By member and then by tensor, the candidate that was chosen.
Plan = dict[str, dict[str, Candidate]]
Corrections = dict[str, ScaleCorrection]


def layer_conflicts(members: list[CandidatesByTensor], layers: list[list[str]]) -> list[float]:
    """Each layer's share of the error that having no deltas causes, as a mean over the members."""
    shares = [
        {name: o[0].error / error_without_deltas(own) for name, o in own.items() if not o[0].alone}
        for own in members
        if own
    ]
    return [
        sum(own.get(name, 0.0) for own in shares for name in names) / max(1, len(shares))
        for names in layers
    ]


class Compressor:
    """Calibrates each member, prices every encoding of each tensor, plans, and writes.

    Afterwards, `conflicts` has each layer's share of the conflict if any member was compressed.
    """

    def __init__(self, job: Job, writer: RepositoryWriter, blends: Blends) -> None:
        self.job, self.writer, self.blends = job, writer, blends
        self.experts = {name: ExpertCompressor(job, name, writer.centre) for name in job.members}
        self.kept: Plan = {}
        self.conflicts: list[float] | None = None
        self.notes: list[Note] = []
        self.least_gain, self.slot_tolerance = LEAST_GAIN, SLOT_TOLERANCE
        self.most_grid_bits = 4
        self.typical_bytes = fmean(
            [
                shape.numel() * job.pool.dtype.itemsize
                for shape in job.pool.shapes.values()
                if len(shape) > 1
            ]
        )

    def write_deltas(self, budget: int) -> None:
        """Write deltas of at most `budget` bytes."""
        job = self.job
        with stage("survey"):
            names, title = list(self.experts), "Comparing with the centre"
            found = job.distributed.map(lambda name: self.experts[name].survey, names, title)
        surveys = dict(zip(names, found, strict=True))
        for name in adapters_that_fit(surveys, budget, self.can_keep):
            self.kept[name], budget = surveys[name].exact, budget - surveys[name].exact_bytes
            text = (
                f"The adapter {name} fits the budget as it is, so it was neither calibrated nor "
                "compressed."
            )
            self.notes.append(Note(text, "kept_adapter", [name]))
        left = {name: own for name, own in surveys.items() if own.exact and name not in self.kept}
        if BASE_NAME in left and (lenders := [n for n in self.blends.fallback_blend if n in left]):
            # The router never chooses a base for which the experts answer.
            self.experts[BASE_NAME].lender = self.experts[lenders[0]]
        if members := [self.experts[name] for name in left]:
            # Before the survey, every fine-tune was taken for a long one.
            expected = sum(own.cost_at(LONG_DISTANCE) for own in members)
            scale_stages(["calibration", "trial"], sum(own.cost for own in members) / expected)
        chosen, corrections = self.choose(likely_shares(left), budget) if left else ({}, {})
        chosen |= self.kept
        with stage("writing"):
            self.writer.write_deltas(
                lambda name: self.experts[name].deltas(
                    chosen.get(name, {}), corrections.get(name, NO_CORRECTION)
                )
            )

    def can_keep(self, adapters: list[str]) -> bool:
        return self.can_blend({name: self.experts[name].survey.exact for name in adapters})

    def can_blend(self, chosen: Plan) -> bool:
        """Whether the engine can run these deltas together."""
        return True

    def choose(self, shares: Mapping[str, float], budget: int) -> tuple[Plan, Corrections]:
        """For the members that have `shares` of the budget, going by their distances."""
        hulls = self.all_hulls({name: share * budget for name, share in shares.items()})
        priorities, corrections = {BASE_NAME: Priority(BASE_PRIORITY)}, {}
        first = self.plan(hulls, budget, priorities)
        tried = [name for name in shares if self.experts[name].has_own_text]
        with stage("trial"):
            outcomes = self.job.distributed.map(
                lambda name: self.job.pieces.once(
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
        # Small matrices, such as grouped keys and values, earn more than their share.
        size = max(tensor.whole_bytes, self.typical_bytes)
        most = LARGEST_SHARE * likely_bytes / self.job.pool.model_bytes * size
        return Pricing(tensor, most, self.least_gain, most_grid_bits=self.most_grid_bits)

    def candidates(self, name: str, likely_bytes: float) -> dict[str, list[Candidate]]:
        return self.experts[name].candidates(partial(self.pricing, likely_bytes))

    def hulls(self, name: str, likely_bytes: float) -> CandidatesByTensor:
        found = self.candidates(name, likely_bytes)
        return {tensor: lower_hull(own) for tensor, own in found.items()}

    def plan(
        self,
        hulls: Mapping[str, CandidatesByTensor],
        budget: int,
        priorities: Mapping[str, Priority],
    ) -> Plan:
        return plan(hulls, budget, self.least_gain / self.job.pool.model_bytes, priorities)
