"""Describe how much an error in one tensor changes an expert's output.

To second order, an error E costs a divergence of tr(E' G E A) / 2, where A is the second moment of
the tensor's inputs and G that of the gradients at its outputs (K-FAC).
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mediator_hf.devices import for_linalg, quick_dtype

from .moments import SecondMoment

# Correlations seen in a sample are trusted this far, and no channel counts as unused.
DAMPING, FLOOR = 0.15, 0.03
# This outweighs the rounding of bfloat16 products, which can make a moment indefinite.
RIDGE = 0.02


@dataclass(frozen=True)
class KroneckerFactor:
    """This holds the weights and correlations of a matrix's rows, or of its columns.

    Once the channels are multiplied by `scales`, [channels], the orthonormal `directions`, [rank,
    channels], cost their `eigenvalues`, [rank], and every other direction costs 1. So whitening
    takes two thin products, where a full factor would take a square one. Its trace is 1.
    """

    scales: Tensor
    directions: Tensor
    eigenvalues: Tensor

    @classmethod
    def of(cls, moment: SecondMoment, rank: int) -> Self:
        """Return the damped factor of a moment, with at most `rank` directions."""
        diagonal = moment.diagonal
        variances = diagonal + FLOOR * diagonal.mean() + torch.finfo(torch.float32).tiny
        shares = variances / variances.sum()
        if not moment.is_correlated:
            return cls(shares.sqrt(), shares.new_zeros(0, len(shares)), shares.new_zeros(0))
        root = _nystrom_root(moment, variances.rsqrt(), min(rank, len(shares)))
        root *= (1 - DAMPING) ** 0.5
        # What the directions leave of each channel's variance counts as uncorrelated.
        unexplained = (1 - root.square().sum(0)).clamp(min=DAMPING)
        root *= unexplained.rsqrt()
        excess, turn = (tensor.to(root) for tensor in torch.linalg.eigh(for_linalg(root @ root.T)))
        directions = normalize(turn.T @ root, dim=1)
        return cls((shares * unexplained).sqrt(), directions, 1 + excess.clamp(min=0))

    @classmethod
    def even(cls, size: int) -> Self:
        """Return a factor in which every channel costs the same."""
        return cls.of(SecondMoment(torch.ones(size)), 0)

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{name: tensor.to(device) for name, tensor in vars(self).items()})

    @property
    def geometric_mean(self) -> float:
        """Return the geometric mean of the costs of all directions."""
        return float((self.eigenvalues.log().sum() / len(self.scales)).exp())

    def stretch_(self, vectors: Tensor, power: float) -> Tensor:
        """Scale each direction of [count, channels] by a power of its eigenvalue, in place."""
        if not len(self.directions):
            return vectors
        directions = self.directions.to(vectors.dtype)
        parts = (vectors @ directions.T).mul_((self.eigenvalues**power - 1).to(vectors.dtype))
        return vectors.addmm_(parts, directions)

    def whiten(self, vectors: Tensor) -> Tensor:
        """Return [count, channels] in coordinates where a row's squared length is its cost."""
        return self.stretch_(vectors * self.scales, 0.5)

    def unwhiten(self, vectors: Tensor) -> Tensor:
        return self.stretch_(vectors.clone(), -0.5).div_(self.scales)


def _nystrom_root(moment: SecondMoment, scales: Tensor, rank: int) -> Tensor:
    """Return a root, [rank, channels], of the scaled moment's leading part and never of more."""

    def times(vectors: Tensor) -> Tensor:
        return moment.times(vectors * scales).mul_(scales)

    start = torch.randn(rank, len(scales), generator=torch.Generator().manual_seed(0)).to(scales)
    basis = torch.linalg.qr(for_linalg(times(start)).T).Q.T.to(scales)
    image = times(basis)
    core, ridge = for_linalg(image @ basis.T), RIDGE
    identity = torch.eye(rank, device=core.device)
    while (found := torch.linalg.cholesky_ex(core + ridge * identity)).info and ridge < len(scales):
        ridge *= 4
    return torch.linalg.solve_triangular(found.L, identity, upper=False).to(scales) @ image


@dataclass(frozen=True)
class Sensitivity:
    """This prices an error in one tensor, at `strength` times its squared norm once whitened."""

    rows: KroneckerFactor
    columns: KroneckerFactor
    strength: float

    @classmethod
    def even(cls, shape: torch.Size) -> Self:
        """Return the sensitivity for no calibration, whose cost is the plain squared error."""
        height, width = shape[:-1].numel(), shape[-1:].numel()
        return cls(KroneckerFactor.even(height), KroneckerFactor.even(width), height * width)

    def to(self, device: torch.device | str) -> Self:
        return replace(self, rows=self.rows.to(device), columns=self.columns.to(device))

    def length(self, squared_norm: float) -> float:
        """Return the root of the divergence that a whitened error of this squared norm causes."""
        return (self.strength * squared_norm) ** 0.5

    def scaled(self, matrix: Tensor) -> Tensor:
        """Do the first half of whitening, the channels' scales, in a dtype for quick products."""
        return (
            (matrix * self.columns.scales).mul_(self.rows.scales[:, None]).to(quick_dtype(matrix))
        )

    def stretch_(self, scaled: Tensor) -> Tensor:
        """Do the second half of whitening, the correlations, in place."""
        return self.rows.stretch_(self.columns.stretch_(scaled, 0.5).T, 0.5).T

    def whiten(self, matrix: Tensor) -> Tensor:
        """Return [rows, columns] in coordinates where every entry's error costs the same."""
        return self.stretch_(self.scaled(matrix))


def as_matrix(tensor: Tensor) -> Tensor:
    """Return a tensor as [rows, last axis]. A vector becomes one row."""
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def squared_norm(matrix: Tensor) -> float:
    """Return the sum of squares. It goes row by row, since one long sum loses digits."""
    return float(torch.linalg.vector_norm(matrix, dim=-1).float().square().sum())
