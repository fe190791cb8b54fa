"""Low rank with unquantised factors: adapters as they came."""

from typing import Any, Self

import torch
from torch import Tensor

from .delta import Delta, Product


class SidePath:
    """Applies left @ right as a weight without building it."""

    def __init__(self, left: Tensor, right: Tensor, transposed: bool, device: torch.device) -> None:
        first, second = (left, right) if transposed else (right.T, left.T)
        self.first, self.second = first.to(device), second.to(device).contiguous()
        self.nbytes = first.nbytes + second.nbytes

    def __call__(self, x: Tensor, centre: Tensor) -> Tensor:
        return x.float() @ self.first @ self.second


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
        return SidePath(*self.factors(), transposed, like.device)

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        path = self.product(transposed, like)
        return path, path.nbytes

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        return (self.left[ids.to(self.left.device)].float() @ self.right.float()).to(centre.device)
