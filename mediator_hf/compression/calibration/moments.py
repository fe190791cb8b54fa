"""Sums over tokens from which a tensor's two K-FAC factors are made."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mediator_hf.devices import quick_dtype

# A wider moment is never formed. Up to this many of its vectors are kept instead.
WIDEST_FORMED = 4096
CHUNK = 128


def column_squares(vectors: Tensor) -> Tensor:
    """Through one buffer, since many short-lived ones would fragment the heap."""
    sums = torch.zeros_like(vectors[:CHUNK], dtype=torch.float32)
    buffer = torch.empty_like(sums)
    for rows in vectors.split(CHUNK):
        wide = buffer[: len(rows)].copy_(rows)
        sums[: len(rows)].addcmul_(wide, wide)
    return sums.sum(0)


@dataclass(frozen=True)
class SecondMoment:
    """A sum of vectors' outer products: its `diagonal`, and either the whole `matrix`, or the
    `vectors` themselves while they are few, or neither if they count as uncorrelated."""

    diagonal: Tensor
    matrix: Tensor | None = None
    vectors: Tensor | None = None

    @classmethod
    def of(cls, vectors: Tensor, weights: Tensor, correlated: bool = True) -> "SecondMoment":
        dtype = quick_dtype(vectors)
        scaled = vectors.to(dtype) * weights.sqrt().to(dtype)[:, None]
        diagonal = column_squares(scaled)
        return cls._compact(diagonal, scaled) if correlated else cls(diagonal)

    @classmethod
    def _compact(cls, diagonal: Tensor, vectors: Tensor) -> "SecondMoment":
        count, width = vectors.shape
        if count <= min(2 * width, WIDEST_FORMED):
            return cls(diagonal, vectors=vectors)
        if width <= WIDEST_FORMED:
            return cls(diagonal, (vectors.T @ vectors).float())
        last = vectors[-WIDEST_FORMED:]
        scales = (diagonal / column_squares(last)).nan_to_num(0.0, 0.0).sqrt()
        return cls(diagonal, vectors=last * scales.to(last))

    @property
    def is_correlated(self) -> bool:
        return self.matrix is not None or self.vectors is not None

    def formed(self) -> Tensor:
        if self.vectors is not None:
            return (self.vectors.T @ self.vectors).float()
        return self.diagonal.diag() if self.matrix is None else self.matrix

    def __add__(self, other: "SecondMoment") -> "SecondMoment":
        diagonal = self.diagonal + other.diagonal
        if self.vectors is not None and other.vectors is not None:
            return self._compact(diagonal, torch.cat([self.vectors, other.vectors]))
        if not (self.is_correlated or other.is_correlated) or len(diagonal) > WIDEST_FORMED:
            return SecondMoment(diagonal)
        return SecondMoment(diagonal, self.formed() + other.formed())

    def with_trace(self, trace: float) -> "SecondMoment":
        scale = float((trace / self.diagonal.sum()).nan_to_num(0.0, 0.0))
        return SecondMoment(
            self.diagonal * scale,
            None if self.matrix is None else self.matrix * scale,
            None if self.vectors is None else self.vectors * scale**0.5,
        )

    def times(self, rows: Tensor) -> Tensor:
        """Row vectors times the moment."""
        if self.vectors is None:
            return rows @ self.formed()
        return (rows.to(self.vectors.dtype) @ self.vectors.T @ self.vectors).float()


@dataclass(frozen=True)
class Moments:
    """Those of a tensor's two sides, and the sum over tokens of its gradient's squared norm."""

    rows: SecondMoment
    columns: SecondMoment
    total: float

    def __add__(self, other: "Moments") -> "Moments":
        total = self.total + other.total
        return Moments(self.rows + other.rows, self.columns + other.columns, total)

    def by_effect(self) -> "Moments":
        """Each side's trace becomes `total`, so that a tied tensor's uses add up by effect."""
        rows, columns = (side.with_trace(self.total) for side in (self.rows, self.columns))
        return Moments(rows, columns, self.total)

    def transposed(self) -> "Moments":
        return Moments(self.columns, self.rows, self.total)


def token_weights(weight_gradient_norms: Tensor, norms: Tensor) -> Tensor:
    """Each token's unit vector counts by the norm of its weight gradient.

    By the squared norm, a handful of tokens would decide the factor.
    """
    return (weight_gradient_norms / norms.square()).nan_to_num(0.0, 0.0)


def has_correlated_outputs(outputs: int, inputs: int) -> bool:
    """A widening layer feeds an elementwise function, which leaves its gradients uncorrelated."""
    return outputs <= 2 * inputs


def linear_moments(inputs: Tensor, gradients: Tensor) -> Moments:
    input_norms, gradient_norms = inputs.norm(dim=1).float(), gradients.norm(dim=1).float()
    # A token's weight gradient is an outer product, whose norm is the product of the norms.
    norms = input_norms * gradient_norms
    correlated = has_correlated_outputs(gradients.shape[1], inputs.shape[1])
    return Moments(
        SecondMoment.of(gradients, token_weights(norms, gradient_norms), correlated),
        SecondMoment.of(inputs, token_weights(norms, input_norms)),
        float(norms.square().sum()),
    )


def embedding_moments(ids: Tensor, gradients: Tensor, rows: int) -> Moments:
    norms = gradients.norm(dim=1).float()
    by_row = torch.bincount(ids.cpu(), norms.cpu(), rows).to(norms)
    columns = SecondMoment.of(gradients, token_weights(norms, norms))
    return Moments(SecondMoment(by_row), columns, float(norms.square().sum()))


def parameter_moments(gradient: Tensor) -> Moments:
    """For any other parameter, only its summed gradient is known, as a matrix."""
    squares = gradient.square()
    columns = squares.sum(0) if len(squares) > 1 else squares.mean().expand(squares.shape[1])
    return Moments(SecondMoment(squares.sum(1)), SecondMoment(columns), float(squares.sum()))
