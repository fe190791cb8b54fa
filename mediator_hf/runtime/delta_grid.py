"""Every entry in one or two bits: for experts that moved too far, and too evenly, for low rank."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .delta import Delta, Product, as_linear
from .delta_int4 import channel_scales
from .int4_kernel import kernel_matrix


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """Each row is cut into 8 / bits equal parts, and part k goes in bits k * bits and up."""
    parts = pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, dim=1)
    return torch.stack([part << (k * bits) for k, part in enumerate(parts)]).sum(
        0, dtype=torch.uint8
    )


def unpack_planes(packed: Tensor, bits: int, length: int) -> Tensor:
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.cat(parts, dim=-1)[..., :length]


def unshifted_planes(packed: Tensor, bits: int) -> Tensor:
    """The codes in fp32, each still multiplied by the value of its place in the byte."""
    masks = packed.new_tensor([(2**bits - 1) << shift for shift in range(0, 8, bits)])
    planes = packed.new_empty(len(packed), len(masks), packed.shape[1], dtype=torch.float32)
    planes.transpose(0, 1).copy_(packed & masks[:, None, None])
    return planes.flatten(1)


class Grid(Delta):
    """Levels one apart around zero, times the row's step and the column's scale. `size` is bits."""

    encoding = "grid"
    codes: Tensor
    steps: Tensor
    exponents: Tensor

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        if self.size not in (1, 2):
            raise ValueError("a grid has 1 or 2 bits")
        return {
            "codes": ((self.height, math.ceil(self.width * self.size / 8)), torch.uint8),
            "steps": ((self.height,), self.dtype),
            "exponents": ((self.width,), torch.uint8),
        }

    def levels(self, codes: Tensor) -> Tensor:
        return unpack_planes(codes, self.size, self.width).float().sub_((2**self.size - 1) / 2)

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        ids = ids.to(self.codes.device)
        rows = self.levels(self.codes[ids]).mul_(self.steps[ids][..., None].float())
        return rows.mul_(channel_scales(self.exponents)).to(centre.device)

    def dense(self, centre: Tensor) -> Tensor:
        return self.lookup(torch.arange(self.height), centre).view(self.shape)

    def sides(self, transposed: bool, device: torch.device) -> list[Tensor]:
        """The scales of the inputs, then of the outputs."""
        sides = [channel_scales(self.exponents).to(device), self.steps.float().to(device)]
        return sides[::-1] if transposed else sides

    def product(self, transposed: bool, like: Tensor) -> Product:
        codes, (inputs, outputs) = self.codes.to(like.device), self.sides(transposed, like.device)
        if transposed:
            return lambda x, centre: ((x * inputs) @ self.levels(codes)).mul_(outputs)
        # Shifting and centring the inputs costs far less than doing so to every code.
        midpoint, length = (2**self.size - 1) / 2, codes.shape[1]
        places = torch.arange(self.width, device=like.device) // length * self.size
        shifted = inputs / 2**places

        def apply(x: Tensor, centre: Tensor) -> Tensor:
            scaled, offsets = x * shifted, (x * inputs).sum(1, keepdim=True).mul_(-midpoint)
            # In pieces, so that a head's codes are never all unpacked.
            pieces = [
                offsets.addmm(scaled, unshifted_planes(piece, self.size)[:, : self.width].T)
                for piece in codes.split(2048)
            ]
            return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)).mul_(outputs)

        return apply

    @property
    def decodes_exactly(self) -> bool:
        return False

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        fast = None
        if like.device.type == "cpu":
            # As 4-bit codes, whose levels lie around 7.5.
            codes = unpack_planes(self.codes, self.size, self.width) + (8 - 2 ** (self.size - 1))
            fast = kernel_matrix(as_linear(codes, transposed), *self.sides(transposed, like.device))
        return fast or (self.product(transposed, like), self.nbytes)
