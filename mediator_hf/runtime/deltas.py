"""A delta is one expert's difference from the centre in one tensor, stored in some encoding.

This file says what each encoding stores and means. products.py multiplies by them.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .errors import RepositoryError

# The 4-bit codes 0 to 15 stand for -7.5 to 7.5.
MIDPOINT = 7.5
# A channel's scale is one byte e, and stands for 2 ** (-e / STEPS_PER_OCTAVE).
STEPS_PER_OCTAVE = 8
# These encodings have files of their own, which are imported and shipped only where they are used.
ENCODING_FILES = {"sparse": "sparse_delta"}


class KeepDtype(nn.Module):
    """The buffers of this module follow the model between devices, but keep their dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            target = fn(tensor.new_empty(0))
            return fn(tensor) if target.dtype == tensor.dtype else tensor.to(target.device)

        return super()._apply(move_only, recurse)


class Revision:
    """A token for one state of a delta. Caches hold it weakly, so their items die with it."""


class Delta(KeepDtype):
    """The base class of the encodings.

    The tensor is seen as a matrix [height, width] whose columns are its last axis. Each encoding
    says what `size` and `dtype` mean. Together with the shape, they fix the stored buffers.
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
        self.revision = Revision()
        for name, (buffer_shape, buffer_dtype) in self.layout().items():
            buffer = stored[name] if stored else torch.zeros(buffer_shape, dtype=buffer_dtype)
            self.register_buffer(name, buffer.contiguous())

    @staticmethod
    def from_spec(spec: str, shape: torch.Size, **stored: Tensor) -> "Delta":
        """Build the delta that "encoding:size:dtype" describes, with zeros unless `stored`."""
        encoding, size, dtype = spec.split(":")
        if encoding in ENCODING_FILES:
            importlib.import_module(f".{ENCODING_FILES[encoding]}", __package__)
        if encoding not in Delta.encodings:
            raise RepositoryError(
                f"config.json names the delta encoding {encoding!r}, but this code reads only "
                f"{', '.join(Delta.encodings | ENCODING_FILES)}. Upgrade mediator-hf."
            )
        return Delta.encodings[encoding](shape, int(size), getattr(torch, dtype), **stored)

    @property
    def spec(self) -> str:
        return f"{self.encoding}:{self.size}:{str(self.dtype).removeprefix('torch.')}"

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers())

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        """Return the shape and dtype of each stored buffer."""
        raise NotImplementedError

    def dense(self, centre: Tensor) -> Tensor:
        """Return the difference in float32, with the shape and the device of `centre`."""
        return self.lookup(torch.arange(self.height), centre).view(self.shape)

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        """Return the rows `ids` of the difference in float32, shaped [*ids.shape, width]."""
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> "Delta":
        """Return the delta of a range of rows, such as one matrix of a stack."""
        raise NotImplementedError

    def _with_buffers(self, height: int, size: int, **changed: Tensor) -> Self:
        stored: dict[str, Any] = self._buffers | changed
        return type(self)(torch.Size((height, self.width)), size, self.dtype, **stored)

    def copy_to(self, device: torch.device) -> Self:
        """Return a new delta on `device`. It shares the buffers that are there already."""
        stored = {name: buffer.to(device) for name, buffer in self.named_buffers()}
        return type(self)(self.shape, self.size, self.dtype, **stored)

    def damage(self) -> str | None:
        """Say what is wrong with the loaded buffers, or return None."""
        for name, buffer in self.named_buffers():
            if buffer.is_floating_point() and not buffer.isfinite().all():
                return f"{name} holds NaN or infinity"
        return None

    def mark_changed(self) -> None:
        """Drop everything that any cache has derived from this delta."""
        self.revision = Revision()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.mark_changed()
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.mark_changed()
        super()._load_from_state_dict(*args, **kwargs)


class Whole(Delta):
    """Stores the expert's tensor itself, since centre + (expert - centre) is not exact in floats.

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
        self.mark_changed()
        return nn.Module._apply(self, fn, recurse)

    def dense(self, centre: Tensor) -> Tensor:
        return self.tensor.to(centre.device, torch.float32) - centre.float()

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        rows = self.tensor[ids.to(self.tensor.device)]
        return rows.to(centre.device, torch.float32) - centre[ids].float()

    def rows(self, start: int, stop: int) -> Self:
        return self._with_buffers(stop - start, 0, tensor=self.tensor.flatten(0, -2)[start:stop])


def factor_dtype(weights: torch.dtype) -> torch.dtype:
    """Return the dtype in which to store factors. Small ones would underflow in float16."""
    return torch.bfloat16 if weights == torch.float16 else weights


class Factors(Delta):
    """The difference is left [height, size] @ right [size, width]."""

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

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        left = self.left[ids.to(self.left.device)]
        return left.to(centre.device).float() @ self.right.to(centre.device).float()

    def rows(self, start: int, stop: int) -> Self:
        return self._with_buffers(stop - start, self.size, left=self.left[start:stop])


def unpack_planes(packed: Tensor, bits: int, length: int) -> Tensor:
    """Return each row's `length` codes. The lowest bits of its bytes come first, then the next."""
    planes = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.cat(planes, dim=-1)[..., :length]


def levels(packed: Tensor, bits: int, length: int) -> Tensor:
    """Return the unpacked codes in float32, centred on zero."""
    return unpack_planes(packed, bits, length).float().sub_((2**bits - 1) / 2)


def channel_scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() / -STEPS_PER_OCTAVE)


class Int4Factors(Delta):
    """The difference is diag(row scales) @ left.T @ diag(strengths) @ right @ diag(column scales).

    Both factors hold `size` rows of 4-bit codes, so their first r rows are the delta at rank r.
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

    def scales(self) -> Sequence[Tensor]:
        """Return the scales of the rows [height] and of the columns [width]."""
        return channel_scales(self.exponents).split([self.height, self.width])

    def factors(self) -> tuple[Tensor, Tensor]:
        """Return float32 factors [height, size] and [size, width] of the difference."""
        row_scales, column_scales = self.scales()
        left = levels(self.left, 4, self.height).mul_(row_scales)
        right = levels(self.right, 4, self.width).mul_(column_scales)
        return left.T, right.mul_(self.strengths[:, None])

    def dense(self, centre: Tensor) -> Tensor:
        left, right = (factor.to(centre.device) for factor in self.factors())
        return (left @ right).view(self.shape)

    def _left_codes(self, rows: Tensor) -> Tensor:
        """Return the left factor's codes for some rows of the matrix, shaped [size, rows]."""
        half = self.left.shape[1]
        return (self.left[:, rows % half] >> (rows // half * 4)) & 15

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        wanted = ids.flatten().to(self.left.device)
        left = (self._left_codes(wanted).T - MIDPOINT) * self.strengths
        left *= channel_scales(self.exponents[wanted, None])
        rows = left @ levels(self.right, 4, self.width)
        rows *= channel_scales(self.exponents[self.height :])
        return rows.view(*ids.shape, self.width).to(centre.device)

    def rows(self, start: int, stop: int) -> Self:
        count = stop - start
        codes = self._left_codes(torch.arange(start, stop, device=self.left.device)).byte()
        low, high = pad(codes, (0, count % 2)).chunk(2, dim=1)
        exponents = torch.cat([self.exponents[start:stop], self.exponents[self.height :]])
        return self._with_buffers(count, self.size, left=low | high << 4, exponents=exponents)


class Grid(Delta):
    """Each entry is a level of `size` bits, times its row's step and its column's scale."""

    encoding = "grid"
    codes: Tensor
    steps: Tensor
    exponents: Tensor

    def layout(self) -> dict[str, tuple[Any, torch.dtype]]:
        if self.size not in (1, 2, 4):
            raise ValueError("a grid has 1, 2 or 4 bits")
        return {
            "codes": ((self.height, math.ceil(self.width * self.size / 8)), torch.uint8),
            "steps": ((self.height,), self.dtype),
            "exponents": ((self.width,), torch.uint8),
        }

    def scales(self) -> Sequence[Tensor]:
        """Return the scales of the rows [height] and of the columns [width]."""
        return self.steps.float(), channel_scales(self.exponents)

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        ids = ids.to(self.codes.device)
        rows = levels(self.codes[ids], self.size, self.width)
        rows *= self.steps[ids][..., None].float()
        return rows.mul_(channel_scales(self.exponents)).to(centre.device)

    def rows(self, start: int, stop: int) -> Self:
        stored = {"codes": self.codes[start:stop], "steps": self.steps[start:stop]}
        return self._with_buffers(stop - start, self.size, **stored)


# A delta and its coefficient, which is a tensor of no axes if a gradient is to reach it.
Part = tuple[Delta, float | Tensor]


def stored_whole(parts: Sequence[Part]) -> Tensor | None:
    """Return the tensor that takes the centre's place, if `parts` are exactly one whole delta."""
    match parts:
        case [(Whole() as delta, float(1) | int(1))]:
            return delta.tensor
    return None


def blended(centre: Tensor, parts: Sequence[Part]) -> Tensor:
    """Return centre + sum of coefficient * delta, computed in float32 and rounded once."""
    if (whole := stored_whole(parts)) is not None:
        return whole.to(centre)
    total = centre.float()
    for delta, coefficient in parts:
        if isinstance(coefficient, Tensor):
            total = total + coefficient.to(total.device) * delta.dense(centre)
        else:
            total = total.add(delta.dense(centre), alpha=coefficient)
    return total.to(centre.dtype)
