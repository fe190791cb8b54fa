"""The default recipe: conflict measured by its effect, and a budget spent where it helps most."""

import torch
from torch import Tensor

from mediator_hf.checkpoints import InputMetadata, meta_model
from mediator_hf.compression.calibration.effort import (
    BASE_SHARE,
    LONG_DISTANCE,
    Effort,
    calibration_bytes,
)
from mediator_hf.compression.calibration.token_rows import PUBLIC_TOKENS
from mediator_hf.compression.centres import centre_mix
from mediator_hf.compression.encoders.encoder import ENTRY_BYTES
from mediator_hf.compression.member import TRIAL_SHARE
from mediator_hf.compression.planning.target_compressor import compressor_for
from mediator_hf.compression.planning.targets import TARGETS, Blends
from mediator_hf.job.batches import BATCH_TOKENS
from mediator_hf.job.fidelity import measuring_tokens
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, CENTRES, MergeOptions
from mediator_hf.repository.report.report import Report
from mediator_hf.runtime.errors import OptionError

from .topic_routed import TopicRouted

CENTRE_SAMPLE = 65_521
# Kept back from the budget for the code, card and pictures: this many bytes, or a 25th if less.
SIDE_FILES = 400_000
NO_LIMIT = 2**62
# A guess, for estimates of size and disk alone: four bits a weight keep this fidelity.
FOUR_BIT_FIDELITY = 99.5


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


def size_for_fidelity(options: MergeOptions, metadata: InputMetadata) -> float:
    """In models, the most that the deltas take when no budget limits them."""
    adapters, full = metadata.adapters_of_base, metadata.full_rank_experts
    members = full + (full > 0 and options.centre != "base")
    each = 1 / 4 if (options.fidelity or 0) <= FOUR_BIT_FIDELITY else 1
    return members * each + sum(own.adapter_bytes for own in adapters) / metadata.model_bytes


class Auto(TopicRouted):
    conflict_measure = "share of the effect on outputs"
    remedy = "It needs a larger --budget."
    can_grow = blends_fallback = True

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        if options.fidelity and not options.prompts:
            raise OptionError("fidelity: it is measured on the experts' prompts; give --prompts")
        if options.target:
            TARGETS[options.target].adaptable(meta_model(metadata.config))

    @classmethod
    def remedy_for(cls, options: MergeOptions) -> str:
        return cls.remedy_within(options.target, options.has_budget)

    @classmethod
    def remedy_within(cls, target: str | None, has_budget: bool) -> str:
        if not target:
            search = "More prompts help, and so does asking for a little more."
            return cls.remedy if has_budget else search
        return (
            f"{TARGETS[target].title} runs only low-rank deltas, and a long fine-tune does not fit "
            f"in those. {'A larger --budget helps a little. ' * has_budget}"
            "`--centre {name}` keeps it whole, at the cost of the experts that were not tuned "
            "from it."
        )

    @classmethod
    def check_room(cls, options: MergeOptions, metadata: InputMetadata, router_bytes: int) -> None:
        tensors = len(list(meta_model(metadata.config).parameters()))
        if options.has_budget:
            delta_allowance(options.budget, metadata.model_bytes, tensors, router_bytes)

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        if options.has_budget:
            return min(options.budget, len(options.experts) + 1)
        return size_for_fidelity(options, metadata) + cls.router_size(options, metadata)

    @classmethod
    def scratch_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        fitted = min(len(options.experts) + 1, 5 * options.budget)
        if options.fidelity is not None:
            fitted = 2 * size_for_fidelity(options, metadata)
        if not (options.prompts or options.describe):
            return fitted
        # An adapter is usually kept as it is, and otherwise gets a small calibration.
        full = metadata.full_rank_experts
        return fitted + calibration_bytes(options, metadata.config, full) / metadata.model_bytes

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        sizes, has_text = Sizes.of(metadata), bool(options.prompts or options.describe)
        full = metadata.full_rank_experts
        effort = Effort.of(options, metadata.config, sizes.parameters, LONG_DISTANCE * is_long)
        members = full + BASE_SHARE * (full > 0 and options.centre != "base")
        thin = Work(quick=2.0 * sizes.parameters * effort.rank)
        pricing = thin * 30 + sizes.reading(10) + Work(calls=3000 * sizes.tensors)
        batches = sizes.reading(3 * effort.tokens / BATCH_TOKENS)
        calibration = sizes.forward(effort.tokens, quick=True) * 5 + batches
        calibration += sizes.forward(min(effort.tokens, PUBLIC_TOKENS)) + sizes.reading(1)
        grids = (thin * 24 + sizes.reading(20)) * is_long
        trial = sizes.forward(measuring_tokens(options, TRIAL_SHARE)) * 5 + sizes.reading(12)
        trials = (trial * has_text + grids) * (1 if options.fidelity is None else 3)
        return super().work(options, metadata, is_long) | {
            "survey": sizes.reading(2 * len(options.experts) + 2),
            "calibration": (calibration * has_text + pricing) * members,
            "trial": trials * full,
            "writing": sizes.reading(members) + grids * (0.1 * full),
        }

    def write_centre(self) -> None:
        self.writer.write_centre(lambda name: (self.centre(name), {}))

    def centre(self, name: str) -> Tensor:
        job = self.job
        if job.options.centre not in CENTRES:
            return job.read(job.pool.experts[job.options.centre], name)
        if job.options.centre == "base":
            return job.pool.base.read(name)
        experts, base = list(job.pool.experts.values()), job.read(job.pool.base, name)
        # Any other centre would spoil an adapter's low rank.
        if job.options.centre == "auto" and any(expert.factors(name) for expert in experts):
            return base
        generator = torch.Generator().manual_seed(job.options.seed)
        sample = torch.randint(base.numel(), (CENTRE_SAMPLE,), generator=generator)
        sample = sample if base.numel() > CENTRE_SAMPLE else torch.arange(base.numel())
        origin = base.flatten()[sample].cpu()
        task_vectors = [expert.read(name).flatten()[sample] - origin for expert in experts]
        mix = centre_mix(
            task_vectors, job.options.centre, BASE_NAME in job.members, bool(job.pool.factor_bytes)
        )
        centre = base * mix[0]
        for expert, weight in zip(experts, mix[1:], strict=True):
            if weight:
                centre.add_(job.read(expert, name), alpha=weight)
        return centre

    def write_deltas(self, router_bytes: int) -> None:
        job, options, pool = self.job, self.job.options, self.job.pool
        allowance = NO_LIMIT
        if options.has_budget:
            tensors = len(pool.shapes)
            allowance = delta_allowance(options.budget, pool.model_bytes, tensors, router_bytes)
        blends = Blends(options.top_k, job.fallback, self.fallback_blend or ())
        compressor = compressor_for(job, self.writer, blends)
        compressor.write_deltas(allowance)
        self.conflicts, self.notes = compressor.conflicts, compressor.notes
        self.kept_exactly = set(compressor.kept)

    def run(self, report: Report) -> None:
        super().run(report)
        if target := self.job.options.target:
            text = (
                f"{TARGETS[target].title} runs these deltas exactly: `mediator serve DIR --engine "
                f"{target}`."
            )
            report.notes.append(Note(text, "target"))
