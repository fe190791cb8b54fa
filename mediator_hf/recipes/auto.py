"""The default recipe: conflict measured by its effect, and a budget spent where it helps most."""

import torch
from torch import Tensor

from mediator_hf.checkpoints import InputMetadata, meta_model
from mediator_hf.compression.centres import centre_mix
from mediator_hf.compression.compressor import Compressor
from mediator_hf.compression.encoders.encoder import ENTRY_BYTES
from mediator_hf.compression.target_compressor import TargetCompressor
from mediator_hf.compression.targets import TARGETS, Blends
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, CENTRES, MergeOptions
from mediator_hf.repository.report import Report
from mediator_hf.runtime.errors import OptionError

from .topic_routed import TopicRouted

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


class Auto(TopicRouted):
    conflict_measure = "share of the effect on outputs"
    remedy = "It needs a larger --budget."
    can_grow = blends_fallback = True

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        if options.target:
            TARGETS[options.target].adaptable(meta_model(metadata.config))

    @classmethod
    def remedy_for(cls, options: MergeOptions) -> str:
        if not options.target:
            return cls.remedy
        return (
            f"{TARGETS[options.target].title} runs only low-rank deltas, and a long fine-tune does "
            "not fit in those. A larger --budget helps a little. `--centre {name}` keeps it whole, "
            "at the cost of the experts that were not tuned from it."
        )

    @classmethod
    def check_room(cls, options: MergeOptions, metadata: InputMetadata, router_bytes: int) -> None:
        tensors = len(list(meta_model(metadata.config).parameters()))
        delta_allowance(options.budget, metadata.model_bytes, tensors, router_bytes)

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        return min(options.budget, len(options.experts) + 1)

    @classmethod
    def scratch_size(cls, options: MergeOptions) -> float:
        return (len(options.experts) + 1) * min(1, 3 * options.budget)

    def write_centre(self) -> None:
        self.writer.write_centre(lambda name: (self.centre(name), {}))

    def centre(self, name: str) -> Tensor:
        job = self.job
        if job.options.centre not in CENTRES:
            return job.read(job.pool.experts[job.options.centre], name)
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

    def write_deltas(self, router_bytes: int) -> None:
        budget, pool = self.job.options.budget, self.job.pool
        allowance = delta_allowance(budget, pool.model_bytes, len(pool.shapes), router_bytes)
        self.conflicts = self.compressor().write_deltas(allowance)

    def compressor(self) -> Compressor:
        job = self.job
        if not job.options.target:
            return Compressor(job, self.writer)
        blends = Blends(job.options.top_k, job.fallback, self.fallback_blend or ())
        return TargetCompressor(job, self.writer, blends)

    def run(self, report: Report) -> None:
        super().run(report)
        if target := self.job.options.target:
            text = (
                f"{TARGETS[target].title} runs these deltas exactly: `mediator serve DIR --engine "
                f"{target}`."
            )
            report.notes.append(Note(text, "target"))
