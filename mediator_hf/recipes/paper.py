"""Route the MLPs of the layers whose signs conflict most, and average the other tensors."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.compression.encoders.sparse import pack_sparse
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.notes import Note
from mediator_hf.options import MergeOptions
from mediator_hf.progress import part
from mediator_hf.repository.report.report import Report
from mediator_hf.routing.fitting import RouterFitter
from mediator_hf.routing.mlp import WIDTH, fit_mlp_router
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.errors import OptionError

from .formulas import conflicted_layers, denoise, largest, running_mean, sign_conflicts
from .routed import RoutedRecipe

DENSITY = 0.14


class Paper(RoutedRecipe):
    """The published method."""

    conflict_measure = "opposite signs per weight"

    @classmethod
    def check(cls, options: MergeOptions, metadata: InputMetadata) -> None:
        super().check(options, metadata)
        layers = metadata.config.get_text_config().num_hidden_layers
        if options.routed_layers and max(options.routed_layers) >= layers:
            raise OptionError(
                f"routed_layers: {max(options.routed_layers)} is not a layer; use 0 to {layers - 1}"
            )

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        config, experts = metadata.config.get_text_config(), len(options.experts) + 1
        head = 4 * WIDTH * (config.hidden_size + experts) if options.prompts else 0
        # By the published rule a half of the layers at most, and usually under a third.
        routed, layers = options.routed_layers, config.num_hidden_layers
        share = 1 / 3 if routed is None else len(routed) / layers
        return experts * share * (options.density or DENSITY) * 1.5 + head / metadata.model_bytes

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        denoising = Sizes.of(metadata).reading(3 + 25 * len(options.experts))
        return super().work(options, metadata) | {"centre": denoising}

    def write_centre(self) -> list[float]:
        job = self.job

        def conflict(layer: int) -> float:
            measure = partial(self.layer_conflict, job.layout.layers[layer])
            return job.cache.get_or_compute(f"conflict-{layer}", measure)

        with part(0, 0.4):
            every = range(len(job.layout.layers))
            conflicts = job.distributed.map(conflict, every, "Measuring conflict")
        layers = job.options.routed_layers
        layers = conflicted_layers(conflicts) if layers is None else layers
        routed = {name for layer in layers for name in job.layout.mlp(layer)}
        with part(0.4, 1):
            self.writer.write_centre(
                lambda name: self.route(name) if name in routed else self.average(name)
            )
        return conflicts

    def denoised(self, name: str, base: Tensor) -> Iterator[Tensor]:
        """Yield each expert's denoised task vector for one tensor."""
        for expert in self.job.pool.experts.values():
            yield denoise(self.job.read(expert, name) - base)

    def layer_conflict(self, names: list[str]) -> float:
        """Return the pairs of experts with opposite signs, per weight of these tensors."""
        job = self.job
        count = sum(sign_conflicts(self.denoised(n, job.read(job.pool.base, n))) for n in names)
        return count / sum(job.pool.shapes[name].numel() for name in names)

    def average(self, name: str) -> tuple[Tensor, dict[str, Delta]]:
        """Return the base plus the mean denoised task vector, and no deltas."""
        base = self.job.read(self.job.pool.base, name)
        if self.job.pool.is_untouched(name):
            return base, {}
        return running_mean(self.denoised(name, base)).add_(base), {}

    def route(self, name: str) -> tuple[Tensor, dict[str, Delta]]:
        """Return the experts' mean, and the largest entries of each one's difference from it."""
        job = self.job
        mean = running_mean(job.read(tuned, name) for tuned in job.pool.experts.values())
        # Deltas are against the centre as it is stored, so that kept entries undo its rounding.
        centre = mean.to(job.pool.dtype)
        deltas: dict[str, Delta] = {}
        for expert, checkpoint in job.experts.items():
            difference = job.read(checkpoint, name) - centre
            kept = largest(difference.abs(), job.options.density or DENSITY) & (difference != 0)
            if kept.any():
                deltas[expert] = pack_sparse(difference, kept, job.pool.dtype)
        return centre, deltas

    def run(self, report: Report) -> None:
        super().run(report)
        if not any(self.writer.written.values()):
            text = (
                "No layer is routed, so every route gives the same averaged model. List layers "
                "with --routed-layers, or use the auto recipe."
            )
            report.add_warnings(Note(text, "nothing_routed"))

    @classmethod
    def router_fitter(cls, job: Job) -> RouterFitter:
        return partial(fit_mlp_router, job)
