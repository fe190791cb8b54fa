"""Adds the experts' products to a linear layer's output, in as few operations as will do.

While decoding, calling an operation costs more than its arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .delta import Product
from .delta_factors import SidePath

# Changes the output in place: (output, input, centre's weight), with one token a row.
Term = Callable[[Tensor, Tensor, Tensor], Any]


class Gate:
    """One expert's weight in `every` row of a batch, and its `own` weights in the `rows` it has."""

    def __init__(self, weights: list[float], device: torch.device) -> None:
        self.first, self.same = weights[0], len(set(weights)) == 1
        self.every = torch.tensor(weights, device=device)[:, None]
        self.rows = self.every[:, 0].nonzero()[:, 0]
        self.own = self.every[self.rows]


class LinearPlan(NamedTuple):
    """A weight and a bias to use in place of the centre's, and the terms to add after.

    `pairs` is the same as the terms, for a lone token, if all are side paths in its dtype.
    """

    weight: Tensor | None
    bias: Tensor | None
    terms: list[Term]
    pairs: list[tuple[Tensor, Tensor, float]]


def for_one_expert(product: Product, gate: Gate) -> Term:
    if gate.same:
        weight = gate.first
        return lambda y, x, centre: y.add_(product(x, centre), alpha=weight)
    batch, rows = len(gate.every), gate.rows

    def add(y: Tensor, x: Tensor, centre: Tensor) -> None:
        # By shape, since latent attention runs a layer on all past tokens at every step.
        if len(x) == batch:
            change = product(x.index_select(0, rows), centre)
            y.index_add_(0, rows, (change * gate.own).to(y.dtype))
            return
        own = x.reshape(batch, -1, x.shape[-1]).index_select(0, rows)
        change = product(own.flatten(0, 1), centre).reshape(len(rows), -1, y.shape[-1])
        by_row = y.view(batch, -1, y.shape[-1])
        by_row.index_add_(0, rows, (change * gate.own[..., None]).to(y.dtype))

    return add


def side_by_side(paths: Sequence[tuple[SidePath, Gate]]) -> Term:
    """One pair of products serves any mix of routes, with each row's gates between the two."""
    down, up = paths[0][0].down.T, paths[0][0].up.T
    if len(paths) > 1:
        down = torch.cat([path.down for path, _ in paths]).T
        up = torch.cat([path.up for path, _ in paths], dim=1).T
    gates = torch.cat([gate.every.expand(-1, len(path.down)) for path, gate in paths], dim=1)
    gates = gates.to(down.dtype)

    def add(y: Tensor, x: Tensor, centre: Tensor) -> None:
        inner = x.to(down.dtype).mm(down)
        if len(x) == len(gates):
            inner.mul_(gates)
        else:
            inner.view(len(gates), -1, len(up)).mul_(gates[:, None])
        if y.dtype == up.dtype:
            y.addmm_(inner, up)
        else:
            y.add_(inner.mm(up))

    return add


def row_shifts(shifts: Tensor) -> Term:
    return lambda y, x, centre: y.view(len(shifts), -1, y.shape[-1]).add_(shifts[:, None])


def plan_terms(
    products: Sequence[tuple[Product, Gate]], x: Tensor
) -> tuple[list[Term], list[tuple[Tensor, Tensor, float]]]:
    """The `terms` and `pairs` of a plan."""
    # Autocast leaves operations in place alone, and their dtypes would then not match.
    fusing = not torch.is_autocast_enabled(x.device.type)
    paths, terms = [], []
    for product, gate in products:
        if fusing and isinstance(product, SidePath):
            paths.append((product, gate))
        else:
            terms.append(for_one_expert(product, gate))
    if not paths:
        return terms, []
    by_vector = not terms and paths[0][0].down.dtype == x.dtype
    pairs = [(path.up, path.down, gate.first) for path, gate in paths if by_vector]
    return [*terms, side_by_side(paths)], pairs
