"""BitDelta (Liu et al., 2024) keeps each delta's signs, times one scale that it distils."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints import InputMetadata, meta_model
from mediator_hf.checkpoints.model.streaming import products_in, streamed_model
from mediator_hf.compression.encoders.factors import adapter_delta
from mediator_hf.compression.expert import ExpertCompressor
from mediator_hf.compression.finished_centre import FinishedCentre, is_centre
from mediator_hf.compression.rounding import pack_planes
from mediator_hf.job.batches import calibration_samples, packed_batch
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import USUAL_TOKENS, MergeOptions
from mediator_hf.progress import stage, track
from mediator_hf.recipes.routed import DeltaSummary
from mediator_hf.recipes.topic_routed import TopicRouted
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.runtime.deltas import Delta, Grid, Whole
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.routed_modules import is_linear

from .training import STEP_TOKENS, wanted_steps

# This is the rate for the logarithm of each scale. It falls to zero over the steps.
LEARNING_RATE = 0.05
# A tensor with three axes, one of them this short, is a convolution, which is small and kept whole.
LONGEST_KERNEL = 8


def signs_and_scale(delta: Tensor) -> tuple[Tensor, float]:
    """Return where Δ is not negative, and the mean of |Δ|, which minimises the squared error."""
    return delta >= 0, float(delta.abs().mean())


def as_grid(signs: Tensor, scale: float) -> Grid:
    """Store `signs` [rows, columns] as a 1-bit grid, whose levels are ±half a step."""
    height, width = signs.shape
    stored = {
        "codes": pack_planes(signs.cpu().to(torch.uint8), 1),
        "steps": torch.full([height], 2 * scale),
        "exponents": torch.zeros(width, dtype=torch.uint8),
    }
    return Grid(signs.shape, 1, torch.float32, **stored)


class BitDelta(TopicRouted):
    """One-bit deltas behind the router of `auto`, so that the two differ only in compression."""

    centred_on_base = blends_fallback = True

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        for name, weight in metadata.architecture.model.named_parameters():
            if weight.ndim == 3 and min(weight.shape[1:]) > LONGEST_KERNEL:
                raise CheckpointError(
                    f"bitdelta has no rule for a stack of matrices such as {name}"
                )

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        sizes = Sizes.of(metadata)
        # A sign takes a sixteenth of a weight. The embedding and the head are kept whole.
        each = 1 / 16 + min(1, 2 * sizes.vocabulary * sizes.width / sizes.parameters)
        return len(options.experts) * each + cls.router_size(options, metadata)

    @classmethod
    def extra_memory(cls, options: MergeOptions) -> float:
        """Return the memory, in models, of the base and the signs that the backward pass holds."""
        return 0 if options.steps == 0 else 4

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        sizes, full = Sizes.of(metadata), metadata.full_rank_experts
        passes = 5 * wanted_steps(options)
        each = sizes.forward(STEP_TOKENS, quick=True) * passes + sizes.reading(12)
        return super().work(options, metadata) | {"writing": each * full}

    @cached_property
    def matrices(self) -> set[str]:
        """The names of the linear weights inside the decoder layers. Other tensors stay whole."""
        modules = meta_model(self.job.pool.config).named_modules()
        inner = {name for names in self.job.layout.layers for name in names}
        return inner & {f"{name}.weight" for name, module in modules if is_linear(module)}

    def write_centre(self) -> None:
        self.writer.write_centre(lambda name: (self.job.pool.base.read(name), {}))

    def compress_experts(self, job: Job, router: FittedRouter | None) -> DeltaSummary:
        with stage("writing"):
            self.writer.write_deltas(partial(self.deltas, job))
        with_text = {*job.samples, *job.stand_ins} & job.pool.experts.keys()
        if self.steps and (full := sorted(with_text - job.pool.factor_bytes.keys())):
            text = f"The scales of {', '.join(full)} were distilled for {self.steps} steps."
            return DeltaSummary(notes=[Note(text, "training", full)])
        return DeltaSummary()

    @property
    def steps(self) -> int:
        return wanted_steps(self.job.options)

    def deltas(self, job: Job, expert: str) -> Iterator[tuple[str, Delta]]:
        """Yield one expert's deltas, each with the name of its tensor."""
        compressor = ExpertCompressor(
            job, expert, FinishedCentre(self.writer.centre, job.pool.base)
        )
        signs: dict[str, Tensor] = {}
        scales: dict[str, float] = {}
        for name in job.layout.parts:
            tensor = compressor.tensor(name)
            # An adapter is smaller than its signs, and exact.
            if tensor.factors:
                yield name, adapter_delta(tensor)
                continue
            weight, centre = tensor.checkpoint.read(name), self.writer.centre(name)
            if is_centre(weight, centre):
                continue
            if name in self.matrices:
                signs[name], scales[name] = signs_and_scale(weight.float() - centre)
            else:
                yield name, Whole.of(weight.to(tensor.dtype))
        if signs and self.steps and compressor.has_prompts:
            scales = self.distilled(job, expert, signs, scales)
        yield from ((name, as_grid(signs[name], scales[name])) for name in signs)

    def distilled(
        self, job: Job, expert: str, signs: dict[str, Tensor], scales: dict[str, float]
    ) -> dict[str, float]:
        """Return the scales after Adam has lowered the logits' squared error, one prompt a step."""
        checkpoint, dtype = job.experts[expert], job.quick_dtype
        streamed = partial(streamed_model, job.pool.config, device=job.device, linear_dtype=dtype)
        student = streamed(
            lambda name: (self.writer.centre if name in signs else checkpoint.read)(name),
            keep_bytes=job.cache_bytes,
        )
        teacher = streamed(checkpoint.read)
        logarithms = {
            name: torch.zeros((), device=job.device, requires_grad=True) for name in signs
        }

        def add_delta(name: str, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            matrix = signs[name].to(job.device, dtype).mul_(2).sub_(1)
            product = inputs[0] @ (matrix if isinstance(module, Conv1D) else matrix.T)
            return output + scales[name] * logarithms[name].exp() * product

        for name in signs:
            owner = student.get_submodule(name.removesuffix(".weight"))
            owner.register_forward_hook(partial(add_delta, name))
        tokens = job.options.calibration_tokens or max(USUAL_TOKENS, STEP_TOKENS * self.steps)
        samples, _ = calibration_samples(job, expert, tokens, 0)
        optimizer = torch.optim.Adam(logarithms.values(), LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        for step in track(range(self.steps), f"Distilling {expert}"):
            text = packed_batch(job, [samples[step % len(samples)]])
            with products_in(dtype, job.device):
                wanted = text.logits(teacher).float()
                with torch.enable_grad():
                    loss = mse_loss(text.logits(student).float(), wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        return {name: scales[name] * float(logarithms[name].exp()) for name in signs}
