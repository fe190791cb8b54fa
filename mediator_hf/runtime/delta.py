"""What every delta encoding provides."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

# Maps inputs [tokens, in] and the centre's weight to the change in a linear layer's output.
Product = Callable[[Tensor, Tensor], Tensor]


class Pinned(nn.Module):
    """A module whose buffers follow the model between devices, but keep their dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            target = fn(tensor.new_empty(0))
            return fn(tensor) if target.dtype == tensor.dtype else tensor.to(target.device)

        return super()._apply(move_only, recurse)


class Delta(Pinned):
    """One expert's difference from the centre in one tensor.

    The tensor is seen as a matrix whose columns are its last axis. `size` and `dtype` mean what the
    encoding says, and together with the shape they fix the stored buffers.
    """

    encoding: ClassVar[str]
    encodings: ClassVar[dict[str, type["Delta"]]] = {}

    def __init_subclass__(cls) -> None:
        Delta.encodings[cls.encoding] = cls

    def __init__(self, shape: torch.Size, size: int, dtype: torch.dtype, **stored: Tensor) -> None:
        super().__init__()
        self.shape, self.size, self.dtype = shape, size, dtype
        self.width = shape[-1] if shape else 1
        self.height = math.prod(shape[:-1])
        for name, (buffer_shape, buffer_dtype) in self.layout().items():
            buffer = stored[name] if stored else torch.zeros(buffer_shape, dtype=buffer_dtype)
            self.register_buffer(name, buffer.contiguous())

    @staticmethod
    def from_spec(spec: str, shape: torch.Size, **stored: Tensor) -> "Delta":
        encoding, size, dtype = spec.split(":")
        return Delta.encodings[encoding](shape, int(size), getattr(torch, dtype), **stored)

    @property
    def spec(self) -> str:
        return f"{self.encoding}:{self.size}:{str(self.dtype).removeprefix('torch.')}"

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        """The shape and dtype of each stored buffer."""
        raise NotImplementedError

    def dense(self, centre: Tensor) -> Tensor:
        """The difference in fp32, in the tensor's shape. The reference for every other method."""
        raise NotImplementedError

    def product(self, transposed: bool, like: Tensor) -> Product:
        """Apply the difference as a linear layer with inputs `like`; Conv1D is `transposed`."""
        raise NotImplementedError

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int] | None:
        """A product for generation that is worth keeping between calls, and its bytes."""
        return None

    @property
    def decodes_exactly(self) -> bool:
        """Whether `decoding_product` is as precise as `product`, and so can serve scoring too."""
        return True

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        """Rows of the difference, for an embedding."""
        raise NotImplementedError

    def damage(self) -> str | None:
        """What is wrong with the loaded buffers, if anything."""
        for name, buffer in self.named_buffers():
            if buffer.is_floating_point() and not buffer.isfinite().all():
                return f"{name} holds NaN or infinity"
        return None


def as_linear(matrix: Tensor, transposed: bool) -> Tensor:
    return matrix.T if transposed else matrix
