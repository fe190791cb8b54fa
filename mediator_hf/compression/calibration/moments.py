"""Sum, over tokens, the moments from which a tensor's two K-FAC factors are made."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mediator_hf.devices import quick_dtype

# A wider moment is never formed. Up to this many of its vectors are kept instead.
WIDEST_FORMED = 4096
CHUNK = 128


def column_squares(vectors: Tensor) -> Tensor:
    """Return the sum of squares of each column of [count, width], in fp32.

    It goes through one buffer, since many short-lived ones would fragment the heap.
    """
    sums = torch.zeros_like(vectors[:CHUNK], dtype=torch.float32)
    buffer = torch.empty_like(sums)
    for rows in vectors.split(CHUNK):
        wide = buffer[: len(rows)].copy_(rows)
        sums[: len(rows)].addcmul_(wide, wide)
    return sums.sum(0)


@dataclass(frozen=True)
class SecondMoment:
    """This is a sum of the outer products of vectors, stored in its smallest form.

    It always has the `diagonal`, [width]. It also has the `vectors` themselves, [count, width],
    while they are few, or else the whole `matrix`. It has neither if they count as uncorrelated.
    """

    diagonal: Tensor
    matrix: Tensor | None = None
    vectors: Tensor | None = None

    @classmethod
    def of(cls, vectors: Tensor, weights: Tensor, correlated: bool = True) -> "SecondMoment":
        """Sum `vectors`, [count, width], each with its weight from `weights`, [count]."""
        dtype = quick_dtype(vectors)
        scaled = vectors.to(dtype) * weights.sqrt().to(dtype)[:, None]
        diagonal = column_squares(scaled)
        return cls._compact(diagonal, scaled) if correlated else cls(diagonal)

    @classmethod
    def _compact(cls, diagonal: Tensor, vectors: Tensor) -> "SecondMoment":
        """Keep the vectors, or their matrix, or the last few scaled to the same diagonal."""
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
        """Return the whole moment, [width, width]."""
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
        """Return `rows`, [count, width], times the moment."""
        if self.vectors is None:
            return rows @ self.formed()
        return (rows.to(self.vectors.dtype) @ self.vectors.T @ self.vectors).float()


@dataclass(frozen=True)
class Moments:
    """This holds the moments of a tensor's rows and of its columns.

    `total` is the sum over tokens of the squared norm of the tensor's gradient.
    """

    rows: SecondMoment
    columns: SecondMoment
    total: float

    def __add__(self, other: "Moments") -> "Moments":
        total = self.total + other.total
        return Moments(self.rows + other.rows, self.columns + other.columns, total)

    def by_effect(self) -> "Moments":
        """Scale each side's trace to `total`, so that a tied tensor's uses add up by effect."""
        rows, columns = (side.with_trace(self.total) for side in (self.rows, self.columns))
        return Moments(rows, columns, self.total)

    def transposed(self) -> "Moments":
        return Moments(self.columns, self.rows, self.total)


def token_weights(weight_gradient_norms: Tensor, norms: Tensor) -> Tensor:
    """Return the weights that make each token's unit vector count by its gradient's norm.

    All three are [tokens]. By the squared norm, a handful of tokens would decide the factor.
    """
    return (weight_gradient_norms / norms.square()).nan_to_num(0.0, 0.0)


def has_correlated_outputs(outputs: int, inputs: int) -> bool:
    """Return whether the gradients at a layer's outputs are worth treating as correlated.

    A widening layer feeds an elementwise function, which leaves its gradients uncorrelated.
    """
    return outputs <= 2 * inputs


def linear_moments(inputs: Tensor, gradients: Tensor) -> Moments:
    """Return a linear layer's moments, from [tokens, inputs] and gradients [tokens, outputs]."""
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
    """Return the moments of a table of `rows`, from ids [tokens] and gradients [tokens, width]."""
    norms = gradients.norm(dim=1).float()
    by_row = torch.bincount(ids.cpu(), norms.cpu(), rows).to(norms)
    columns = SecondMoment.of(gradients, token_weights(norms, norms))
    return Moments(SecondMoment(by_row), columns, float(norms.square().sum()))


def parameter_moments(gradient: Tensor) -> Moments:
    """Return the moments of any other parameter, from its summed gradient as a matrix."""
    squares = gradient.square()
    columns = squares.sum(0) if len(squares) > 1 else squares.mean().expand(squares.shape[1])
    return Moments(SecondMoment(squares.sum(1)), SecondMoment(columns), float(squares.sum()))
