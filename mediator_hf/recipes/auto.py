"""The default recipe: conflict measured by its effect, and a budget spent where it helps most."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from mediator_hf.checkpoints.streaming import streamed_model
from mediator_hf.compression.calibration import Calibration, Listener
from mediator_hf.compression.centres import centre_mix
from mediator_hf.compression.encoders import ENTRY_BYTES, LEAST_GAIN, Encoder
from mediator_hf.compression.planner import (
    Candidate,
    error_without_deltas,
    lower_hull,
    plan,
    predicted_loss,
)
from mediator_hf.compression.rescaling import (
    NO_CORRECTION,
    ScaleCorrection,
    corrected,
    fit_correction,
)
from mediator_hf.compression.sensitivity import Sensitivity, as_matrix
from mediator_hf.job.batches import packed_batch, split_samples
from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import divergence, member_logits
from mediator_hf.options import BASE_NAME
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.routing.gaussian import fit_gaussian_router
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.experts import blended

from .routed import RoutedRecipe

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
CENTRE_SAMPLE = 65_521
# Kept back from the budget for the code, card and pictures: this many bytes, or a 25th if less.
SIDE_FILES = 400_000


def delta_allowance(budget: float, model_bytes: int, tensors: int, router_bytes: int) -> int:
    """What a budget leaves for deltas."""
    total = int(budget * model_bytes)
    fixed = router_bytes + 2 * ENTRY_BYTES * tensors
    left = total - min(SIDE_FILES, total // 25) - fixed
    if left < 0:
        raise OptionError(
            f"budget: {budget:g} is {total:,} bytes, too little for the router and the index, "
            f"which take {fixed:,}; use at least {1.1 * fixed / model_bytes:.2g}"
        )
    return left


class Auto(RoutedRecipe):
    conflict_measure = "share of the effect on outputs"
    remedy = "It needs a larger --budget."

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.least_gain = LEAST_GAIN / job.pool.model_bytes
        self.spool = job.scratch

    def write_centre(self) -> None:
        self.draft.write_centre(lambda name: (self.centre(name), {}))

    def centre(self, name: str) -> Tensor:
        job = self.job
        experts, base = list(job.pool.experts.values()), job.read(job.pool.base, name)
        # Any other centre would spoil an adapter's low rank.
        if job.options.centre == "auto" and any(expert.factors(name) for expert in experts):
            return base
        generator = torch.Generator().manual_seed(job.options.seed)
        sample = torch.randint(base.numel(), (CENTRE_SAMPLE,), generator=generator)
        sample = sample if base.numel() > CENTRE_SAMPLE else torch.arange(base.numel())
        origin = base.flatten()[sample].cpu()
        task_vectors = [expert.read(name).flatten()[sample] - origin for expert in experts]
        mix = centre_mix(task_vectors, job.options.centre, BASE_NAME in job.members)
        centre = base * mix[0]
        for expert, weight in zip(experts, mix[1:], strict=True):
            if weight:
                centre.add_(job.read(expert, name), alpha=weight)
        return centre

    def fit_router(self) -> FittedRouter:
        return fit_gaussian_router(self.job, self.draft.centre)

    def encoder(self, member: str, name: str) -> Encoder:
        spool = self.spool / f"{member}.{self.draft.indices[name]}"
        return Encoder(self.job, self.job.members[member], name, self.draft.centre, spool)

    def price(self, member: str, name: str, sensitivity: Sensitivity) -> list[Candidate]:
        options = self.job.options
        share = LARGEST_SHARE * options.budget
        return self.encoder(member, name).offers(sensitivity, share, options.seed)

    def distances(self, member: str) -> tuple[list[str], float]:
        """The tensors where a member differs from the centre, and by what share of their norm."""
        job, differing, squares = self.job, [], torch.zeros(2)
        for name in job.layout.parts:
            own, centre = job.members[member].read(name).float(), self.draft.centre(name).float()
            if not torch.equal(own, centre):
                differing.append(name)
                squares += torch.stack([own.dist(centre), centre.norm()]).square()
        return differing, float((squares[0] / squares[1]).sqrt())

    def menus(self, member: str) -> dict[str, list[Candidate]]:
        return {name: lower_hull(own) for name, own in self.offers(member).items()}

    def offers(self, member: str) -> dict[str, list[Candidate]]:
        """The offers for each tensor in which a member differs from the centre."""
        job, checkpoint = self.job, self.job.members[member]
        differing, distance = self.distances(member)
        if not differing:
            return {}
        offers: dict[str, list[Candidate]] = {}
        with tqdm(desc=f"Compressing {member}", total=len(differing)) as progress:

            def listen(name: str, sensitivity: Sensitivity) -> None:
                offers[name] = self.price(member, name, sensitivity)
                progress.update()

            if job.samples:
                whole = self.calibrate(member, set(differing), distance, listen)
                for name in offers:
                    if job.layout.parts[name] == "embeddings":
                        offers[name] = [
                            replace(o, error=o.error**2 / whole, alone=True) for o in offers[name]
                        ]
            for name in differing:
                if name not in offers:
                    listen(name, Sensitivity.even(as_matrix(job.read(checkpoint, name))))
        return {name: offers[name] for name in differing}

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
            for read in (checkpoint.read, self.draft.centre)
        )
        noise = min(max(NOISE_PER_DISTANCE * distance, LEAST_NOISE), MOST_NOISE)
        calibration = Calibration(own, names, listen)
        calibration.run(text, job.options.seed, shared, noise)
        return max(calibration.divergence, SMALLEST_DIVERGENCE)

    def allowance(self, router_bytes: int) -> int:
        budget, pool = self.job.options.budget, self.job.pool
        return delta_allowance(budget, pool.model_bytes, len(pool.shapes), router_bytes)

    def write_deltas(self, router_bytes: int) -> None:
        job, members = self.job, list(self.job.members)
        budget = self.allowance(router_bytes)
        menus = dict(zip(members, job.distributed.map(self.menus, members), strict=True))
        priorities = {BASE_NAME: BASE_PRIORITY}
        first = plan(menus, budget, self.least_gain, priorities)
        tried = [member for member in members if member in job.samples and menus[member]]
        trials = job.distributed.map(
            lambda m: self.trial(m, first[m]), tried, "Trying the plan" if tried else None
        )
        boosts = dict.fromkeys(members, NO_CORRECTION)
        for member, (boosts[member], loss) in zip(tried, trials, strict=True):
            # Predictions are too hopeful for some experts, which should then get more.
            predicted = predicted_loss(menus[member], first[member])
            priorities[member] = min(max(loss / max(predicted, 1e-6), 1 / SURPRISE), SURPRISE)
        chosen = plan(menus, budget, self.least_gain, priorities)
        shares = [
            {
                name: o[0].error / error_without_deltas(own)
                for name, o in own.items()
                if not o[0].alone
            }
            for own in menus.values()
            if own
        ]
        self.conflicts = [
            sum(own.get(name, 0.0) for own in shares for name in names) / max(1, len(shares))
            for names in job.layout.layers
        ]
        self.draft.write_deltas(lambda member: self.deltas(member, chosen[member], boosts[member]))

    def trial(self, member: str, chosen: dict[str, Candidate]) -> tuple[ScaleCorrection, float]:
        """The boost that suits a plan, and the share of fidelity that it then loses."""
        job, checkpoint = self.job, self.job.members[member]
        # From the other end, since the deltas fit the calibration's own samples too well.
        samples = reversed(split_samples(job, member)[0])
        text = packed_batch(job, checkpoint, samples, self.tokens(member, TRIAL_SHARE))

        def weight(boost: ScaleCorrection, name: str) -> Tensor:
            centre = self.draft.centre(name)
            if name not in chosen or not chosen[name].encoding:
                return centre
            delta = self.delta(member, name, chosen[name], boost)
            return blended(centre.to(job.device, torch.float32), [(delta, 1.0)])

        logits = partial(member_logits, job, member, text=text)
        teacher = logits(checkpoint.read)
        boost, student = fit_correction(teacher, lambda boost: logits(partial(weight, boost)))
        whole = max(
            divergence(teacher, logits(self.draft.centre)), SMALLEST_DIVERGENCE * len(teacher)
        )
        return boost, divergence(teacher, student) / whole

    def delta(self, member: str, name: str, offer: Candidate, boost: ScaleCorrection) -> Delta:
        return corrected(
            self.encoder(member, name).encode(offer), NO_CORRECTION if offer.alone else boost
        )

    def deltas(
        self, member: str, chosen: dict[str, Candidate], boost: ScaleCorrection
    ) -> Iterator[tuple[str, Delta]]:
        for name, offer in chosen.items():
            if offer.encoding:
                yield name, self.delta(member, name, offer, boost)
