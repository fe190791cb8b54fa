"""Low rank with 4-bit factors."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from .delta import Delta, Product
from .delta_factors import SidePath
from .int4_kernel import kernel_product

# Codes 0 to 15 stand for -7.5 to 7.5.
MIDPOINT = 7.5
# A channel's scale is one byte e, and stands for 2 ** (-e / STEPS_PER_OCTAVE).
STEPS_PER_OCTAVE = 8
# Up to this rank, calling the kernel takes longer than two plain products.
LARGEST_PLAIN_RANK = 40


def pack_nibbles(codes: Tensor) -> Tensor:
    """The first half of each row goes in the low nibbles, the second in the high ones."""
    low, high = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2)).chunk(2, dim=1)
    return low | (high << 4)


def unpack_nibbles(packed: Tensor, length: int) -> Tensor:
    return torch.cat([packed & 15, packed >> 4], dim=1)[:, :length]


def channel_scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() / -STEPS_PER_OCTAVE)


def levels(packed: Tensor, length: int) -> Tensor:
    return unpack_nibbles(packed, length).float().sub_(MIDPOINT)


class Int4Factors(Delta):
    """diag(row scales) @ left.T @ diag(strengths) @ right @ diag(column scales), of rank `size`.

    Both factors hold one component a row, so the first r rows are the delta at rank r.
    """

    encoding = "int4"
    left: Tensor
    right: Tensor
    strengths: Tensor
    exponents: Tensor

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        return {
            "left": ((self.size, math.ceil(self.height / 2)), torch.uint8),
            "right": ((self.size, math.ceil(self.width / 2)), torch.uint8),
            "strengths": ((self.size,), self.dtype),
            "exponents": ((self.height + self.width,), torch.uint8),
        }

    def truncated(self, rank: int) -> Self:
        leading = {name: getattr(self, name)[:rank] for name in ("left", "right", "strengths")}
        return type(self)(self.shape, rank, self.dtype, exponents=self.exponents, **leading)

    def scales(self) -> tuple[Tensor, Tensor]:
        scales = channel_scales(self.exponents)
        return scales[: self.height], scales[self.height :]

    def factors(self) -> tuple[Tensor, Tensor]:
        rows, columns = self.scales()
        left = levels(self.left, self.height).mul_(rows)
        return left.T, levels(self.right, self.width).mul_(columns).mul_(self.strengths[:, None])

    def dense(self, centre: Tensor) -> Tensor:
        left, right = (factor.to(centre.device) for factor in self.factors())
        return (left @ right).view(self.shape)

    def sides(self, transposed: bool) -> list[tuple[Tensor, Tensor]]:
        """The packed codes and channel scales of the input side, then of the output side."""
        sides = list(zip((self.left, self.right), self.scales(), strict=True))
        return sides if transposed else sides[::-1]

    def product(self, transposed: bool, like: Tensor) -> Product:
        (first, inputs), (second, outputs) = (
            (codes.to(like.device), scales.to(like.device))
            for codes, scales in self.sides(transposed)
        )
        strengths = self.strengths.to(like.device)

        def apply(x: Tensor, centre: Tensor) -> Tensor:
            down, up = levels(first, len(inputs)), levels(second, len(outputs))
            # The scales go on whichever is smaller: the tokens or the factors.
            if len(x) < self.size:
                return ((x * inputs) @ down.T * strengths @ up).mul_(outputs)
            return x.float() @ down.mul_(inputs).T * strengths @ up.mul_(outputs)

        return apply

    @property
    def decodes_exactly(self) -> bool:
        return self.size <= LARGEST_PLAIN_RANK

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        if self.decodes_exactly:
            path = SidePath.of(*self.factors(), transposed, like)
            return path, path.nbytes
        (first, inputs), (second, outputs) = self.sides(transposed)
        fast = like.device.type == "cpu" and kernel_product(
            unpack_nibbles(first, len(inputs)),
            unpack_nibbles(second, len(outputs)),
            inputs,
            self.strengths,
            outputs,
        )
        return fast or (self.product(transposed, like), self.nbytes)

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        wanted, half = ids.flatten().to(self.left.device), self.left.shape[1]
        codes = (self.left[:, wanted % half] >> (wanted // half * 4)) & 15
        left = (codes.T - MIDPOINT) * self.strengths * channel_scales(self.exponents[wanted, None])
        rows = left @ levels(self.right, self.width) * channel_scales(self.exponents[self.height :])
        return rows.view(*ids.shape, self.width).to(centre.device)
