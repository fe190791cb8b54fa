"""Turns the members' differences from a finished centre into deltas that fit a budget."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from mediator_hf.checkpoints.streaming import streamed_model
from mediator_hf.checkpoints.support import irregular_tensors
from mediator_hf.job.batches import packed_batch, split_samples
from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import divergence, member_logits
from mediator_hf.options import BASE_NAME
from mediator_hf.repository.writer import RepositoryWriter
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.experts import blended

from .calibration import Calibration, Listener
from .encoders import encode, price
from .encoders.encoder import LEAST_GAIN, ExpertTensor
from .planner import (
    Candidate,
    CandidatesByTensor,
    error_without_deltas,
    lower_hull,
    plan,
    predicted_loss,
)
from .rescaling import NO_CORRECTION, ScaleCorrection, fit_correction
from .sensitivity import Sensitivity, as_matrix

# No delta is fitted to more than this many times the budget's share of its tensor.
LARGEST_SHARE = 2.0
# The base has no skill to lose, and the centre is a fair stand-in for it.
BASE_PRIORITY = 0.1
# The further an expert has moved, the more of its delta is drift that points every way, and the
# more noise its calibration needs. This many times its relative distance, within these bounds.
NOISE_PER_DISTANCE, LEAST_NOISE, MOST_NOISE = 25.0, 0.3, 2.0
# Of the calibration tokens.
TRIAL_SHARE = 0.125
# A trial is short, so it moves an expert's priority by at most this factor.
SURPRISE = 4.0
# Below this, per token, a divergence is mostly the rounding of the calibration.
SMALLEST_DIVERGENCE = 1e-3

# By member and then by tensor, the candidate that was chosen.
Plan = dict[str, dict[str, Candidate]]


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
    """Calibrates each member, prices every encoding of each tensor, plans, and writes."""

    def __init__(self, job: Job, writer: RepositoryWriter) -> None:
        self.job, self.writer = job, writer
        self.cache_folder = job.scratch

    def tensor(self, member: str, name: str) -> ExpertTensor:
        return ExpertTensor(self.job, self.job.members[member], name, self.writer.centre)

    def cache(self, member: str, name: str) -> Path:
        return self.cache_folder / f"{member}.{self.writer.indices[name]}"

    def price(self, member: str, name: str, sensitivity: Sensitivity) -> list[Candidate]:
        share = LARGEST_SHARE * self.job.options.budget
        return price(self.tensor(member, name), sensitivity, share, self.cache(member, name))

    def distances(self, member: str) -> tuple[list[str], float]:
        """The tensors where a member differs from the centre, and by what share of their norm."""
        job, differing, squares = self.job, [], torch.zeros(2)
        for name in job.layout.parts:
            own, centre = job.members[member].read(name).float(), self.writer.centre(name).float()
            if not torch.equal(own, centre):
                differing.append(name)
                squares += torch.stack([own.dist(centre), centre.norm()]).square()
        return differing, float((squares[0] / squares[1]).sqrt())

    def hulls(self, member: str) -> dict[str, list[Candidate]]:
        return {name: lower_hull(own) for name, own in self.candidates(member).items()}

    def candidates(self, member: str) -> dict[str, list[Candidate]]:
        """The candidates for each tensor in which a member differs from the centre."""
        job, checkpoint = self.job, self.job.members[member]
        differing, distance = self.distances(member)
        if not differing:
            return {}
        candidates: dict[str, list[Candidate]] = {}
        with tqdm(desc=f"Compressing {member}", total=len(differing)) as progress:

            def listen(name: str, sensitivity: Sensitivity) -> None:
                candidates[name] = self.price(member, name, sensitivity)
                progress.update()

            if job.samples or job.stand_ins:
                whole = self.calibrate(member, set(differing), distance, listen)
                for name in candidates:
                    if job.layout.parts[name] == "embeddings":
                        candidates[name] = [
                            replace(o, error=o.error**2 / whole, alone=True)
                            for o in candidates[name]
                        ]
            for name in differing:
                if name not in candidates:
                    listen(name, Sensitivity.even(as_matrix(job.read(checkpoint, name))))
        return {name: candidates[name] for name in differing}

    def tokens(self, member: str, share: float = 1.0) -> int:
        """The base matters less, and is calibrated on less."""
        return round(
            self.job.options.calibration_tokens * share / (4 if member == BASE_NAME else 1)
        )

    def calibrate(self, member: str, names: set[str], distance: float, listen: Listener) -> float:
        """Returns the centre's divergence from the member, per token."""
        job, checkpoint = self.job, self.job.members[member]
        text = packed_batch(job, checkpoint, split_samples(job, member)[0], self.tokens(member))
        own, shared = (
            streamed_model(job.pool.config, read, job.device)
            for read in (checkpoint.read, self.writer.centre)
        )
        noise = min(max(NOISE_PER_DISTANCE * distance, LEAST_NOISE), MOST_NOISE)
        calibration = Calibration(own, names, listen, not irregular_tensors(job.pool.config))
        calibration.run(text, job.options.seed, shared, noise)
        return max(calibration.divergence, SMALLEST_DIVERGENCE)

    def plan(
        self, hulls: Mapping[str, CandidatesByTensor], budget: int, priorities: Mapping[str, float]
    ) -> Plan:
        return plan(hulls, budget, LEAST_GAIN / self.job.pool.model_bytes, priorities)

    def write_deltas(self, budget: int) -> list[float]:
        """Write deltas of at most `budget` bytes, and return each layer's share of the conflict."""
        job, members = self.job, list(self.job.members)
        hulls = dict(zip(members, job.distributed.map(self.hulls, members), strict=True))
        priorities = {BASE_NAME: BASE_PRIORITY}
        first = self.plan(hulls, budget, priorities)
        tried = [name for name in members if name in {*job.samples, *job.stand_ins} and hulls[name]]
        trials = job.distributed.map(
            lambda m: self.trial(m, first[m]), tried, "Trying the plan" if tried else None
        )
        corrections = dict.fromkeys(members, NO_CORRECTION)
        for member, (corrections[member], loss) in zip(tried, trials, strict=True):
            # Predictions are too hopeful for some experts, which should then get more.
            predicted = predicted_loss(hulls[member], first[member])
            priorities[member] = min(max(loss / max(predicted, 1e-6), 1 / SURPRISE), SURPRISE)
        chosen = self.plan(hulls, budget, priorities)
        self.writer.write_deltas(lambda m: self.deltas(m, chosen[m], corrections[m]))
        return layer_conflicts(list(hulls.values()), job.layout.layers)

    def trial(self, member: str, chosen: dict[str, Candidate]) -> tuple[ScaleCorrection, float]:
        """The correction that suits a plan, and the share of fidelity that it then loses."""
        job, checkpoint = self.job, self.job.members[member]
        # From the other end, since the deltas fit the calibration's own samples too well.
        samples = reversed(split_samples(job, member)[0])
        text = packed_batch(job, checkpoint, samples, self.tokens(member, TRIAL_SHARE))

        def weight(correction: ScaleCorrection, name: str) -> Tensor:
            centre = self.writer.centre(name)
            if name not in chosen or not chosen[name].encoding:
                return centre
            delta = self.delta(member, name, chosen[name], correction)
            return blended(centre.to(job.device, torch.float32), [(delta, 1.0)])

        logits = partial(member_logits, job, member, text=text)
        teacher = logits(checkpoint.read)
        correction, student = fit_correction(
            teacher, lambda correction: logits(partial(weight, correction))
        )
        whole = max(
            divergence(teacher, logits(self.writer.centre)), SMALLEST_DIVERGENCE * len(teacher)
        )
        return correction, divergence(teacher, student) / whole

    def delta(
        self, member: str, name: str, candidate: Candidate, correction: ScaleCorrection
    ) -> Delta:
        correction = NO_CORRECTION if candidate.alone else correction
        return encode(self.tensor(member, name), candidate, correction, self.cache(member, name))

    def deltas(
        self, member: str, chosen: dict[str, Candidate], correction: ScaleCorrection
    ) -> Iterator[tuple[str, Delta]]:
        for name, candidate in chosen.items():
            if candidate.encoding:
                yield name, self.delta(member, name, candidate, correction)
