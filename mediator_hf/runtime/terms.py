"""Adds one expert's product to a linear layer's output, in as few operations as will do.

While decoding, calling an operation costs more than its arithmetic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .delta import Product
from .delta_factors import SidePath

# Changes the output in place: (output, input, centre's weight), with one token a row.
Term = Callable[[Tensor, Tensor, Tensor], Any]


class Gate:
    """One expert's weight in `every` row of a batch, and its `own` weights in the `rows` it has."""

    def __init__(self, weights: list[float], device: torch.device) -> None:
        self.every = torch.tensor(weights, device=device)[:, None]
        self.rows = self.every[:, 0].nonzero()[:, 0]
        self.own = self.every[self.rows]


def for_every_row(product: Product, weight: float, dtype: torch.dtype) -> Term:
    if isinstance(product, SidePath) and dtype == torch.float32:
        first, second = product.first, product.second
        return lambda y, x, centre: (
            y.addmm_(x.mm(first), second, alpha=weight)
            if y.dtype == dtype
            else y.add_(product(x, centre), alpha=weight)
        )
    return lambda y, x, centre: y.add_(product(x, centre), alpha=weight)


def for_some_rows(product: Product, gate: Gate, dtype: torch.dtype) -> Term:
    batch, rows = len(gate.every), gate.rows

    def add(y: Tensor, x: Tensor, centre: Tensor) -> None:
        # By shape, since latent attention runs a layer on all past tokens at every step.
        if len(x) != batch:
            own = x.reshape(batch, -1, x.shape[-1]).index_select(0, rows)
            change = product(own.flatten(0, 1), centre).reshape(len(rows), -1, y.shape[-1])
            by_row = y.view(batch, -1, y.shape[-1])
            by_row.index_add_(0, rows, (change * gate.own[..., None]).to(y.dtype))
        elif isinstance(product, SidePath) and y.dtype == dtype == torch.float32:
            y.addmm_(x.mm(product.first).mul_(gate.every), product.second)
        else:
            change = product(x.index_select(0, rows), centre)
            y.index_add_(0, rows, (change * gate.own).to(y.dtype))

    return add
