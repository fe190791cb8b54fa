"""`twin` and `lora` both store truncated SVDs around a centre, behind a softmax router."""

from abc import abstractmethod
from dataclasses import replace

from torch import Tensor

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.compression.svd import truncated_svd
from mediator_hf.job.context import Job
from mediator_hf.job.work import Sizes, Work
from mediator_hf.options import MergeOptions
from mediator_hf.recipes.routed import RoutedRecipe
from mediator_hf.routing.fitting import FittedRouter, RouterFitter
from mediator_hf.routing.mlp import fit_mlp_router
from mediator_hf.runtime.deltas import Delta, Factors, Whole, factor_dtype


class LowRank(RoutedRecipe):
    """A routed recipe whose subclass chooses the centre, the ranks and the router's depth."""

    distributed = False

    @classmethod
    def resolve(cls, options: MergeOptions) -> MergeOptions:
        # These methods never fall back, so the base needs no place among the routes.
        return options.model_copy(update={"fallback": next(iter(options.experts))})

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        return len(options.experts)

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        sizes = Sizes.of(metadata)
        svd = Work(exact=12.0 * sizes.parameters * sizes.width) + sizes.reading(6)
        return super().work(options, metadata) | {"centre": svd * len(options.experts)}

    @abstractmethod
    def centre(self, name: str) -> Tensor:
        """Return one tensor of the shared weights."""

    @abstractmethod
    def rank(self, full_rank: int) -> int:
        """Return the rank that a matrix keeps, unless the user has chosen one."""

    @classmethod
    @abstractmethod
    def router_layers(cls, job: Job) -> int:
        """Return how many of the centre's layers the router reads a prompt with."""

    def write_centre(self) -> None:
        self.writer.write_centre(self.split)

    def split(self, name: str) -> tuple[Tensor, dict[str, Delta]]:
        """Return the centre's tensor `name`, and the delta of each expert that differs from it."""
        job, dtype = self.job, self.job.pool.dtype
        centre, narrow = self.centre(name).to(dtype), factor_dtype(dtype)
        deltas: dict[str, Delta] = {}
        for expert, checkpoint in job.experts.items():
            weight = job.read(checkpoint, name)
            if not (difference := weight - centre).any():
                continue
            if weight.ndim < 2:
                deltas[expert] = Whole.of(weight.to(dtype))
            else:
                matrix = difference.flatten(0, -2)
                rank = job.options.rank or self.rank(min(matrix.shape))
                left, right = truncated_svd(matrix, rank)
                deltas[expert] = Factors.of(centre.shape, left.to(narrow), right.to(narrow))
        return centre, deltas

    @classmethod
    def router_fitter(cls, job: Job) -> RouterFitter:
        def fit(centre: Reader) -> FittedRouter:
            fitted = fit_mlp_router(job, centre, cls.router_layers(job), confidence=0)
            return replace(fitted, temperature=1.0)

        return fit
