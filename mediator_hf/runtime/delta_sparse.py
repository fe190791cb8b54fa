"""The published encoding: a share of the entries, with one byte of position for each."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from .delta import Delta, Product

# The longest block whose count of entries always fits in a byte.
BLOCK = 255


class Sparse(Delta):
    """`size` entries. Each row is cut into blocks; `counts` says how many entries a block holds,
    and `offsets` where each lies in its block."""

    encoding = "sparse"
    values: Tensor
    offsets: Tensor
    counts: Tensor

    @classmethod
    def of(cls, difference: Tensor, kept: Tensor, dtype: torch.dtype) -> Self:
        """Pack the entries of `difference` where `kept` is true."""
        width = difference.shape[-1] if difference.ndim else 1
        height, blocks = difference.numel() // width, math.ceil(width / BLOCK)
        rows, columns = kept.reshape(height, width).nonzero(as_tuple=True)
        counts = torch.bincount(rows * blocks + columns // BLOCK, minlength=height * blocks)
        return cls(
            difference.shape,
            len(rows),
            dtype,
            values=difference.reshape(height, width)[rows, columns].to(dtype),
            offsets=(columns % BLOCK).to(torch.uint8),
            counts=counts.view(height, blocks).to(torch.uint8),
        )

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        return {
            "values": ((self.size,), self.dtype),
            "offsets": ((self.size,), torch.uint8),
            "counts": ((self.height, math.ceil(self.width / BLOCK)), torch.uint8),
        }

    def row_starts(self) -> Tensor:
        return torch.nn.functional.pad(self.counts.sum(1).cumsum(0), (1, 0))

    @staticmethod
    def positions(counts: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        blocks = torch.repeat_interleave(counts.flatten().int())
        rows = blocks // counts.shape[1]
        return rows, (blocks - rows * counts.shape[1]) * BLOCK + offsets

    def dense(self, centre: Tensor) -> Tensor:
        matrix = torch.zeros(self.height, self.width, device=self.values.device)
        matrix[self.positions(self.counts, self.offsets)] = self.values.float()
        return matrix.view(self.shape).to(centre.device)

    def product(self, transposed: bool, like: Tensor) -> Product:
        if like.device.type not in ("cpu", "cuda"):
            # No sparse products elsewhere.
            dense = self.dense(like)
            return lambda x, centre: x.float() @ (dense if transposed else dense.T)
        _, columns = self.positions(self.counts, self.offsets)
        with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta
            matrix = torch.sparse_csr_tensor(
                self.row_starts().int(),
                columns,
                self.values.float(),
                (self.height, self.width),
                check_invariants=False,
            ).to(like.device)
        if transposed:
            matrix = matrix.t().to_sparse_csr()

        def apply(x: Tensor, centre: Tensor) -> Tensor:
            if len(x) == 1:
                return torch.mv(matrix, x[0].float())[None]
            return (matrix @ x.T.float().contiguous()).T

        return apply

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        return self.product(transposed, like), 8 * self.size

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        wanted = ids.flatten().to(self.counts.device)
        counts = self.counts[wanted]
        lengths = counts.sum(1)
        # Where each wanted row starts in the stored entries, less where it starts in ours.
        shifts = self.row_starts()[wanted] - (lengths.cumsum(0) - lengths)
        entries = shifts.repeat_interleave(lengths)
        entries += torch.arange(len(entries), device=entries.device)
        rows = torch.zeros(len(wanted), self.width, device=entries.device)
        rows[self.positions(counts, self.offsets[entries])] = self.values[entries].float()
        return rows.view(*ids.shape, self.width).to(centre.device)

    def damage(self) -> str | None:
        if (total := int(self.counts.sum())) != self.size:
            return f"counts add up to {total}, not {self.size}"
        rows, columns = self.positions(self.counts, self.offsets)
        if (self.offsets >= BLOCK).any() or (columns >= self.width).any():
            return "offsets are out of range"
        if ((rows.long() * self.width + columns).diff() <= 0).any():
            return "offsets are out of order"
        return super().damage()
