"""Store and multiply by a sparse delta. Only a repository that has one gets this file."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .deltas import Delta
from .products import EXACT_PRODUCTS, Product, as_linear

# A sparse row is cut into blocks of this length, whose count of entries always fits in a byte.
BLOCK = 255


class Sparse(Delta):
    """The difference has `size` entries that are not zero.

    Each row is cut into blocks. `counts` says how many entries each block holds, and `offsets`
    where each entry lies in its block.
    """

    encoding = "sparse"
    values: Tensor
    offsets: Tensor
    counts: Tensor

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        return {
            "values": ((self.size,), self.dtype),
            "offsets": ((self.size,), torch.uint8),
            "counts": ((self.height, math.ceil(self.width / BLOCK)), torch.uint8),
        }

    def row_starts(self) -> Tensor:
        """Return the index of each row's first entry, and then their total: [height + 1]."""
        return pad(self.counts.sum(1).cumsum(0), (1, 0))

    @staticmethod
    def positions(counts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and the column of each entry."""
        blocks = torch.repeat_interleave(counts.flatten().int())
        rows = blocks // counts.shape[1]
        return rows, (blocks - rows * counts.shape[1]) * BLOCK + offsets

    def dense(self, centre: Tensor) -> Tensor:
        matrix = torch.zeros(self.height, self.width, device=self.values.device)
        matrix[self.positions(self.counts, self.offsets)] = self.values.float()
        return matrix.view(self.shape).to(centre.device)

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        wanted = ids.flatten().to(self.counts.device)
        counts = self.counts[wanted]
        lengths = counts.sum(1)
        # A shift is where a wanted row starts among the stored entries, less where it does in ours.
        shifts = self.row_starts()[wanted] - (lengths.cumsum(0) - lengths)
        entries = shifts.repeat_interleave(lengths)
        entries += torch.arange(len(entries), device=entries.device)
        rows = torch.zeros(len(wanted), self.width, device=entries.device)
        rows[self.positions(counts, self.offsets[entries])] = self.values[entries].float()
        return rows.view(*ids.shape, self.width).to(centre.device)

    def rows(self, start: int, stop: int) -> Self:
        first, last = self.row_starts()[[start, stop]].tolist()
        entries = {"values": self.values[first:last], "offsets": self.offsets[first:last]}
        counts = self.counts[start:stop]
        return self._with_buffers(stop - start, last - first, counts=counts, **entries)

    def damage(self) -> str | None:
        if (total := int(self.counts.sum())) != self.size:
            return f"counts add up to {total}, not {self.size}"
        rows, columns = self.positions(self.counts, self.offsets)
        if (self.offsets >= BLOCK).any() or (columns >= self.width).any():
            return "offsets are out of range"
        if ((rows.long() * self.width + columns).diff() <= 0).any():
            return "offsets are out of order"
        return super().damage()


def sparse_product(delta: Sparse, transposed: bool, like: Tensor) -> Product:
    if like.device.type not in ("cpu", "cuda"):
        # torch has no sparse products on other devices.
        dense = as_linear(delta.dense(like).to(like.dtype), transposed)
        return Product(lambda x: linear(x, dense), dense.nbytes)
    _, columns = delta.positions(delta.counts, delta.offsets)
    entries = delta.row_starts().int(), columns, delta.values.float()
    with warnings.catch_warnings(action="ignore"):  # torch warns that sparse rows are a beta.
        size = delta.height, delta.width
        matrix = torch.sparse_csr_tensor(*entries, size, check_invariants=False)
    if transposed:
        matrix = matrix.t().to_sparse_csr()

    def multiply(x: Tensor) -> Tensor:
        if len(x) == 1:
            return torch.mv(matrix, x[0].float())[None]
        return (matrix @ x.T.float().contiguous()).T

    return Product(multiply, 8 * delta.size)


EXACT_PRODUCTS[Sparse.encoding] = sparse_product
