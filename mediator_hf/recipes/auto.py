"""Measure conflict by its effect on outputs, and spend a budget of bytes where it helps most."""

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
from mediator_hf.compression.encoders.encoder import ENTRY_BYTES, module_bytes
from mediator_hf.compression.expert import TRIAL_SHARE
from mediator_hf.compression.planning.target_compressor import compressor_for
from mediator_hf.compression.planning.targets import TARGETS
from mediator_hf.job.batches import BATCH_TOKENS
from mediator_hf.job.context import Job
from mediator_hf.job.fidelity import measuring_tokens
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, CENTRES, DEFAULT_BUDGET, MergeOptions
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.routing.stored_router import topics_bytes
from mediator_hf.runtime.errors import OptionError

from .routed import DeltaSummary
from .topic_routed import TopicRouted

# This many entries of a tensor are enough to choose its centre.
CENTRE_SAMPLE = 65_521
# The code, card and pictures get this many bytes of the budget, or a 25th of it if that is less.
SIDE_FILES = 400_000
NO_LIMIT = 2**62
# A guess, for estimates of size and disk alone: four bits a weight keep this fidelity.
FOUR_BIT_FIDELITY = 99.5
# This many full fine-tunes may share the default budget, which is meant for about four.
MOST_IN_DEFAULT_BUDGET, USUAL_SHARE = 64, DEFAULT_BUDGET / 4


def delta_allowance(budget: float, model_bytes: int, tensors: int, router_bytes: int) -> int:
    """Return the bytes that a budget leaves for deltas, beside the router and the side files."""
    total = int(budget * model_bytes)
    fixed = router_bytes + 2 * ENTRY_BYTES * tensors
    left = total - min(SIDE_FILES, total // 25) - fixed
    if left < 0:
        raise OptionError(
            f"budget: {budget:g} is {total:,} bytes, too little for the router and the index, "
            f"which take {fixed:,}; use at least {1.1 * fixed / model_bytes:.2g}"
        )
    return left


def base_needs_delta(options: MergeOptions, metadata: InputMetadata) -> bool:
    """Return whether the centre may leave the base, which only full fine-tunes make it do."""
    return metadata.full_rank_experts > 0 and options.centre != "base"


def size_for_fidelity(options: MergeOptions, metadata: InputMetadata) -> float:
    """Return the most that the deltas take when no budget limits them, in models."""
    compressed = metadata.full_rank_experts + int(base_needs_delta(options, metadata))
    each = 1 / 4 if (options.fidelity or 0) <= FOUR_BIT_FIDELITY else 1
    return compressed * each + metadata.adapters_size


def check_default_budget(metadata: InputMetadata) -> None:
    """Refuse to divide the default budget among so many experts that each would be lost."""
    has_dora = (model.adapter and model.adapter.dora for model in metadata.inputs.values())
    if (count := metadata.full_rank_experts + sum(map(bool, has_dora))) > MOST_IN_DEFAULT_BUDGET:
        raise OptionError(
            f"budget: {count:,} experts are no plain LoRA adapters of the base, and the default of "
            f"{DEFAULT_BUDGET:g} would leave each only {DEFAULT_BUDGET / count:.2%} of one model. "
            f"Choose with --fidelity 99, or with a --budget such as {count * USUAL_SHARE:.3g}"
        )


class Auto(TopicRouted):
    """The default recipe, which compresses each expert's difference from a shared centre."""

    conflict_measure = "share of the effect on outputs"
    can_grow = blends_fallback = True

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        if options.fidelity and not options.prompts:
            raise OptionError("fidelity: it is measured on the experts' prompts; give --prompts")
        if options.exempts_adapters:
            check_default_budget(metadata)
        if options.target:
            TARGETS[options.target].adaptable(meta_model(metadata.config))

    @classmethod
    def remedy_for(cls, options: MergeOptions) -> str:
        return cls.remedy_within(options.target, options.has_budget)

    @classmethod
    def remedy_within(cls, target: str | None, has_budget: bool) -> str:
        """Return the advice for a low fidelity, in a merge for this `target` engine or for none."""
        if not (target and TARGETS[target].is_low_rank):
            if has_budget:
                return "It needs a larger --budget."
            return "More prompts help, and so does asking for a little more."
        larger = "A larger --budget helps a little. " if has_budget else ""
        return (
            f"{TARGETS[target].title} runs only low-rank deltas, and a long fine-tune does not fit "
            f"in those. {larger}"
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
        if options.exempts_adapters:
            compressed = options.budget if metadata.full_rank_experts else 0
            return compressed + metadata.adapters_size + cls.router_size(options, metadata)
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
        sizes, full = Sizes.of(metadata), metadata.full_rank_experts
        distance = LONG_DISTANCE if is_long else 0
        effort = Effort.of(options, metadata.config, sizes.parameters, distance)
        compressed = full + (BASE_SHARE if base_needs_delta(options, metadata) else 0)
        thin_product = Work(quick=2.0 * sizes.parameters * effort.rank)
        pricing = thin_product * 30 + sizes.reading(10) + Work(calls=3000 * sizes.tensors)
        grids = thin_product * 24 + sizes.reading(20) if is_long else Work()
        calibration = trial = Work()
        if options.prompts or options.describe:
            calibration = sizes.forward(effort.tokens, quick=True) * 5
            calibration += sizes.reading(3 * effort.tokens / BATCH_TOKENS)
            calibration += sizes.forward(min(effort.tokens, PUBLIC_TOKENS)) + sizes.reading(1)
            trial = sizes.forward(measuring_tokens(options, TRIAL_SHARE)) * 5 + sizes.reading(12)
        trials = (trial + grids) * (1 if options.fidelity is None else 3)
        return super().work(options, metadata, is_long) | {
            "survey": sizes.reading(2 * (full + min(1, len(options.experts) - full)) + 2),
            "calibration": (calibration + pricing) * compressed,
            "trial": trials * full,
            "writing": sizes.reading(compressed) + grids * (0.1 * full),
        }

    def write_centre(self) -> None:
        self.writer.write_centre(lambda name: (self.centre(name), {}))

    def centre(self, name: str) -> Tensor:
        """Return the shared tensor called `name`, as the `centre` option asks."""
        job = self.job
        if job.options.centre not in CENTRES:
            return job.read(job.pool.experts[job.options.centre], name)
        if job.options.centre == "base" or job.pool.is_untouched(name):
            return job.pool.base.read(name)
        experts, base = list(job.pool.experts.values()), job.read(job.pool.base, name)
        # Any other centre would spoil an adapter's low rank.
        if job.options.centre == "auto" and any(expert.factors(name) for expert in experts):
            return base
        inherit = sum(expert.inherits(name) for expert in experts)
        # The median of points is at any place that has most of them.
        if job.options.centre != "mean" and 2 * inherit > len(experts):
            return base
        generator = torch.Generator().manual_seed(job.options.seed)
        sample = torch.randint(base.numel(), (CENTRE_SAMPLE,), generator=generator)
        sample = sample if base.numel() > CENTRE_SAMPLE else torch.arange(base.numel())
        origin = base.flatten()[sample].cpu()
        task_vectors = [expert.read(name).flatten()[sample] - origin for expert in experts]
        mix = centre_mix(
            task_vectors, job.options.centre, BASE_NAME in job.experts, bool(job.pool.factor_bytes)
        )
        centre = base * mix[0]
        for expert, weight in zip(experts, mix[1:], strict=True):
            if weight:
                centre.add_(job.read(expert, name), alpha=weight)
        return centre

    def compress_experts(self, job: Job, router: FittedRouter | None) -> DeltaSummary:
        options, pool = job.options, job.pool
        allowance = NO_LIMIT
        if options.has_budget:
            taken = module_bytes(router.router if router else None)
            if router and options.exempts_adapters:
                taken -= topics_bytes(router.router)
            allowance = delta_allowance(options.budget, pool.model_bytes, len(pool.shapes), taken)
        fallback_blend = router.fallback_blend if router else None
        compressor = compressor_for(job, self.writer, fallback_blend or ())
        compressor.write_deltas(allowance, options.exempts_adapters)
        notes = list(compressor.notes)
        if target := options.target:
            text = (
                f"{TARGETS[target].title} runs these deltas exactly: `mediator serve DIR --engine "
                f"{target}`."
            )
            notes.append(Note(text, "target"))
        return DeltaSummary(notes, compressor.conflicts, set(compressor.kept))
