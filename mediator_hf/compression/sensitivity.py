"""How much an error in one tensor changes an expert's output.

To second order, an error E costs a divergence of tr(E' G E A) / 2, where A is the second moment of
the tensor's inputs and G that of the gradients at its outputs (K-FAC).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

# Correlations seen in a few thousand tokens are trusted this far, and no channel counts as unused.
DAMPING, FLOOR = 0.2, 0.03
FEEDBACK_BLOCKS = 16


class KroneckerFactor:
    """The weights and correlations of a matrix's rows, or of its columns."""

    def __init__(self, moments: Tensor) -> None:
        """`moments` is a full matrix, or its diagonal."""
        diagonal = moments if moments.ndim == 1 else moments.diag()
        variances = diagonal + FLOOR * diagonal.mean() + torch.finfo(torch.float32).tiny
        self.scales = (variances / variances.sum()).sqrt()
        self.factor: Tensor | None = None
        if moments.ndim == 2:
            # Rounding runs backwards, so the channels that matter most go first.
            self.order = variances.argsort(stable=True)
            inverse = variances.rsqrt()
            correlations = (moments * inverse * inverse[:, None])[self.order][:, self.order]
            correlations.mul_(1 - DAMPING).fill_diagonal_(1.0)
            self.factor = torch.linalg.cholesky(correlations).mul_(self.scales[self.order, None])

    def whiten(self, vectors: Tensor) -> Tensor:
        """Row vectors, in coordinates where their squared length is their cost."""
        if self.factor is None:
            return vectors * self.scales
        return vectors.index_select(1, self.order) @ self.factor

    def unwhiten(self, vectors: Tensor) -> Tensor:
        if self.factor is None:
            return vectors / self.scales
        ordered = torch.linalg.solve_triangular(self.factor, vectors, upper=False, left=False)
        return torch.empty_like(ordered).index_copy_(1, self.order, ordered)

    @cached_property
    def feedback(self) -> list[tuple[int, int, Tensor]]:
        """Per block of ordered channels, last first: how it best absorbs later ones' errors."""
        assert self.factor is not None
        size = len(self.factor)
        width = -(-size // FEEDBACK_BLOCKS)
        blocks = []
        for start in reversed(range(0, size, width)):
            stop = min(size, start + width)
            own, later = self.factor[start:stop, start:stop], self.factor[stop:, start:stop]
            absorb = torch.linalg.solve_triangular(own, later, upper=False, left=False)
            blocks.append((start, stop, absorb))
        return blocks


@dataclass
class Sensitivity:
    """An error costs `strength` times its squared norm after whitening."""

    rows: KroneckerFactor
    columns: KroneckerFactor
    strength: float

    @classmethod
    def even(cls, matrix: Tensor) -> Self:
        """With nothing to calibrate on, the cost is the plain squared error."""
        height, width = matrix.shape
        return cls(
            KroneckerFactor(matrix.new_ones(height)),
            KroneckerFactor(matrix.new_ones(width)),
            height * width,
        )

    def length(self, squared_norm: float) -> float:
        """The root of the divergence that a whitened error of this squared norm causes."""
        return (self.strength * squared_norm) ** 0.5

    def whiten(self, matrix: Tensor) -> Tensor:
        return self.whiten_rows(self.columns.whiten(matrix))

    def whiten_rows(self, by_column: Tensor) -> Tensor:
        """Finish a matrix whose columns are whitened. It may be overwritten."""
        if self.rows.factor is None:
            return by_column.mul_(self.rows.scales[:, None])
        return self.rows.factor.T @ by_column.index_select(0, self.rows.order)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
