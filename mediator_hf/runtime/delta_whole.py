"""The lossless encoding: the expert's own tensor."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .delta import Delta, Product, as_linear


class Whole(Delta):
    """Stores the tensor itself, since centre + (expert - centre) is not exact in floats.

    Unlike the other encodings it is a weight, so it takes the dtype that the model is loaded in.
    """

    encoding = "whole"
    tensor: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.shape, 0, tensor.dtype, tensor=tensor)

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        return {"tensor": (self.shape, torch.get_default_dtype())}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return nn.Module._apply(self, fn, recurse)

    def dense(self, centre: Tensor) -> Tensor:
        return self.tensor.to(centre.device, torch.float32) - centre.float()

    def product(self, transposed: bool, like: Tensor) -> Product:
        own = as_linear(self.tensor.to(like), transposed)
        return lambda x, centre: linear(x, own) - linear(x, as_linear(centre, transposed))

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        own = self.tensor[ids.to(self.tensor.device)]
        return own.to(centre.device, torch.float32) - centre[ids].float()
