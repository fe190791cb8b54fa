"""Low rank with unquantised factors: adapters as they came."""

from typing import Any, Self

import torch
from torch import Tensor

from .delta import Delta, Product


def factor_dtype(weights: torch.dtype) -> torch.dtype:
    """Small factors underflow in float16."""
    return torch.bfloat16 if weights == torch.float16 else weights


class SidePath:
    """Applies up @ down as a linear layer's weight, without building it."""

    def __init__(self, up: Tensor, down: Tensor) -> None:
        self.up, self.down = up.contiguous(), down.contiguous()
        self.nbytes = up.nbytes + down.nbytes

    @classmethod
    def of(cls, left: Tensor, right: Tensor, transposed: bool, like: Tensor) -> Self:
        # Small factors underflow in float16, and on a CPU small products are slow in bfloat16.
        widen = like.dtype == torch.float16 or like.device.type == "cpu"
        dtype = torch.promote_types(like.dtype, torch.float32) if widen else like.dtype
        pair = (right.T, left.T) if transposed else (left, right)
        return cls(*(factor.to(like.device, dtype) for factor in pair))

    def __call__(self, x: Tensor, centre: Tensor) -> Tensor:
        return x.to(self.down.dtype) @ self.down.T @ self.up.T


class Factors(Delta):
    """The difference is left @ right. `size` is the rank."""

    encoding = "factors"
    left: Tensor
    right: Tensor

    @classmethod
    def of(cls, shape: torch.Size, left: Tensor, right: Tensor) -> Self:
        return cls(shape, len(right), left.dtype, left=left, right=right)

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        return {
            "left": ((self.height, self.size), self.dtype),
            "right": ((self.size, self.width), self.dtype),
        }

    def factors(self) -> tuple[Tensor, Tensor]:
        return self.left.float(), self.right.float()

    def dense(self, centre: Tensor) -> Tensor:
        left, right = (factor.to(centre.device) for factor in self.factors())
        return (left @ right).view(self.shape)

    def product(self, transposed: bool, like: Tensor) -> SidePath:
        return SidePath.of(*self.factors(), transposed, like)

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        path = self.product(transposed, like)
        return path, path.nbytes

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        return (self.left[ids.to(self.left.device)].float() @ self.right.float()).to(centre.device)
