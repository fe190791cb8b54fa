"""What twin and lora share: truncated SVDs around a centre, mixed by a softmax router."""

from dataclasses import replace

import torch
from torch import Tensor

from mediator_hf.job.context import Job
from mediator_hf.recipes.routed import RoutedRecipe
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.routing.mlp import fit_mlp_router
from mediator_hf.runtime.deltas import Delta, Factors, Whole, factor_dtype


def truncated_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(left, right) of the nearest matrix of that rank. A Gram matrix is the quick way there."""
    if matrix.shape[0] < matrix.shape[1]:
        left, right = truncated_svd(matrix.T, rank)
        return right.T, left.T
    directions = torch.linalg.eigh(matrix.T @ matrix).eigenvectors[:, -rank:]
    return matrix @ directions, directions.T


class LowRank(RoutedRecipe):
    def __init__(self, job: Job) -> None:
        # These methods never fall back, so the base needs no place among the routes.
        job.options = job.options.model_copy(update={"fallback": next(iter(job.pool.experts))})
        super().__init__(job)

    def centre(self, name: str) -> Tensor:
        raise NotImplementedError

    def rank(self, full_rank: int) -> int:
        raise NotImplementedError

    def router_layers(self) -> int:
        raise NotImplementedError

    def write_centre(self) -> None:
        self.draft.write_centre(self.split)

    def split(self, name: str) -> tuple[Tensor, dict[str, Delta]]:
        job, dtype = self.job, self.job.pool.dtype
        centre, narrow = self.centre(name).to(dtype), factor_dtype(dtype)
        deltas: dict[str, Delta] = {}
        for member, checkpoint in job.members.items():
            own = job.read(checkpoint, name)
            if not (difference := own - centre).any():
                continue
            if own.ndim < 2:
                deltas[member] = Whole.of(own.to(dtype))
            else:
                matrix = difference.flatten(0, -2)
                left, right = truncated_svd(
                    matrix, job.options.rank or self.rank(min(matrix.shape))
                )
                deltas[member] = Factors.of(centre.shape, left.to(narrow), right.to(narrow))
        return centre, deltas

    def fit_router(self) -> FittedRouter:
        fitted = fit_mlp_router(self.job, self.draft.centre, self.router_layers(), confidence=0)
        return replace(fitted, temperature=1.0)
