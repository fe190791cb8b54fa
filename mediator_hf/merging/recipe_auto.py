"""The default recipe: conflict measured by its effect, and a budget spent where it helps most."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.delta import Delta
from mediator_hf.runtime.delta_int4 import Int4Factors
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.experts import blended

from .calibration import Calibration
from .centres import centre_mix
from .encoders import ENTRY_BYTES, LEAST_GAIN, Encoder
from .fidelity import member_logits
from .job import Job
from .passages import passages, split_samples
from .planner import Offer, plan, stake, worthwhile
from .recipe import RoutedRecipe
from .rescaling import NO_BOOST, Boost, boosted, fit_boost
from .routing import FittedRouter
from .routing_gaussian import fit_gaussian_router
from .sensitivity import Sensitivity, as_matrix
from .streaming import streamed_model

# No delta is fitted to more than this many times the budget's share of its tensor.
LARGEST_SHARE = 2.0
# Of the calibration tokens.
BOOST_SHARE = 0.2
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

    def price(self, member: str, name: str, sensitivity: Sensitivity) -> list[Offer]:
        options = self.job.options
        share = LARGEST_SHARE * options.budget
        return self.encoder(member, name).offers(sensitivity, share, options.seed)

    def menus(self, member: str) -> dict[str, list[Offer]]:
        """The offers for each tensor in which a member differs from the centre."""
        job, checkpoint = self.job, self.job.members[member]
        differing = [
            name
            for name in job.anatomy.parts
            if not torch.equal(checkpoint.read(name).float(), self.draft.centre(name).float())
        ]
        menus: dict[str, list[Offer]] = {}
        if not differing:
            return menus
        with tqdm(desc=f"Compressing {member}", total=len(differing)) as progress:

            def listen(name: str, sensitivity: Sensitivity) -> None:
                menus[name] = worthwhile(self.price(member, name, sensitivity))
                progress.update()

            if job.samples:
                samples, _ = split_samples(job, member)
                text = passages(job, checkpoint, samples, job.options.calibration_tokens)
                model = streamed_model(job.pool.config, checkpoint.read, job.device)
                shared = streamed_model(job.pool.config, self.draft.centre, job.device)
                Calibration(model, set(differing), listen).run(text, job.options.seed, shared)
            for name in differing:
                if name not in menus:
                    listen(name, Sensitivity.even(as_matrix(job.read(checkpoint, name))))
        return {name: menus[name] for name in differing}

    def allowance(self, router_bytes: int) -> int:
        budget, pool = self.job.options.budget, self.job.pool
        return delta_allowance(budget, pool.model_bytes, len(pool.shapes), router_bytes)

    def write_deltas(self, router_bytes: int) -> None:
        job, members = self.job, list(self.job.members)
        budget = self.allowance(router_bytes)
        menus = dict(zip(members, job.team.map(self.menus, members), strict=True))
        chosen = plan(menus, budget, self.least_gain)
        shares = [
            {name: o[0].error / stake(own) for name, o in own.items()}
            for own in menus.values()
            if own
        ]
        self.conflicts = [
            sum(own.get(name, 0.0) for own in shares for name in names) / max(1, len(shares))
            for names in job.anatomy.layers
        ]
        self.draft.write_deltas(lambda member: self.deltas(member, chosen[member]))

    def boost(self, member: str, chosen: dict[str, Offer]) -> Boost:
        job, checkpoint = self.job, self.job.members[member]
        if not job.samples or all(o.encoding != Int4Factors.encoding for o in chosen.values()):
            return NO_BOOST
        # From the other end, since the deltas fit the calibration's own samples too well.
        samples = reversed(split_samples(job, member)[0])
        text = passages(
            job, checkpoint, samples, round(BOOST_SHARE * job.options.calibration_tokens)
        )

        def weight(boost: Boost, name: str) -> Tensor:
            centre = self.draft.centre(name)
            if name not in chosen or not chosen[name].encoding:
                return centre
            delta = boosted(self.encoder(member, name).encode(chosen[name]), boost)
            return blended(centre.to(job.device, torch.float32), [(delta, 1.0)])

        teacher = member_logits(job, member, checkpoint.read, text)
        return fit_boost(teacher, lambda b: member_logits(job, member, partial(weight, b), text))

    def deltas(self, member: str, chosen: dict[str, Offer]) -> Iterator[tuple[str, Delta]]:
        boost = self.boost(member, chosen)
        for name, offer in chosen.items():
            if offer.encoding:
                yield name, boosted(self.encoder(member, name).encode(offer), boost)
