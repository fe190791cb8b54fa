"""The encodings in which an expert's difference from the centre is stored and applied."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from .errors import RepositoryError
from .gpu_kernel import gpu_kernel_takes, launch

# Maps inputs [tokens, in] to what a delta adds to a linear layer's output.
Product = Callable[[Tensor], Tensor]


class KeepDtype(nn.Module):
    """A module whose buffers follow the model between devices, but keep their dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(tensor: Tensor) -> Tensor:
            target = fn(tensor.new_empty(0))
            return fn(tensor) if target.dtype == tensor.dtype else tensor.to(target.device)

        return super()._apply(move_only, recurse)


class Delta(KeepDtype):
    """One expert's difference from the centre in one tensor.

    The tensor is seen as a matrix whose columns are its last axis. `size` and `dtype` mean what the
    encoding says, and together with the shape they fix the stored buffers.
    """

    encoding: ClassVar[str]
    encodings: ClassVar[dict[str, type["Delta"]]] = {}
    # Whether `decoding_product` is as precise as `product`, and so can serve scoring too.
    decodes_exactly = True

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
        if encoding not in Delta.encodings:
            raise RepositoryError(
                f"config.json names the delta encoding {encoding!r}, but this code reads only "
                f"{', '.join(Delta.encodings)}. Upgrade mediator-hf."
            )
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
        """A faster product that is worth keeping between calls, and its bytes."""
        return None

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        """Rows of the difference, for an embedding."""
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> "Delta":
        """The same for some rows alone, such as one matrix of a stack."""
        raise NotImplementedError

    def _with_rows(self, height: int, size: int, **changed: Tensor) -> Self:
        stored: dict[str, Any] = self._buffers | changed
        return type(self)(torch.Size((height, self.width)), size, self.dtype, **stored)

    def damage(self) -> str | None:
        """What is wrong with the loaded buffers, if anything."""
        for name, buffer in self.named_buffers():
            if buffer.is_floating_point() and not buffer.isfinite().all():
                return f"{name} holds NaN or infinity"
        return None


def as_linear(matrix: Tensor, transposed: bool) -> Tensor:
    return matrix.T if transposed else matrix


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
        """The tensor's own product. The caller scales the centre's down, to make room for it."""
        own = as_linear(self.tensor.to(like), transposed)
        return lambda x: linear(x, own)

    def rows(self, start: int, stop: int) -> Self:
        return self._with_rows(stop - start, 0, tensor=self.tensor.flatten(0, -2)[start:stop])

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        own = self.tensor[ids.to(self.tensor.device)]
        return own.to(centre.device, torch.float32) - centre[ids].float()


def factor_dtype(weights: torch.dtype) -> torch.dtype:
    """Small factors underflow in float16."""
    return torch.bfloat16 if weights == torch.float16 else weights


class LowRankProduct:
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

    def __call__(self, x: Tensor) -> Tensor:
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

    def product(self, transposed: bool, like: Tensor) -> LowRankProduct:
        return LowRankProduct.of(*self.factors(), transposed, like)

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        path = self.product(transposed, like)
        return path, path.nbytes

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        return (self.left[ids.to(self.left.device)].float() @ self.right.float()).to(centre.device)

    def rows(self, start: int, stop: int) -> Self:
        return self._with_rows(stop - start, self.size, left=self.left[start:stop])


# The longest block whose count of entries always fits in a byte.
BLOCK = 255


class Sparse(Delta):
    """`size` entries. Each row is cut into blocks; `counts` says how many entries a block holds,
    and `offsets` where each lies in its block."""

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
        return pad(self.counts.sum(1).cumsum(0), (1, 0))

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
            return lambda x: x.float() @ (dense if transposed else dense.T)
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

        def apply(x: Tensor) -> Tensor:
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

    def rows(self, start: int, stop: int) -> Self:
        first, last = self.row_starts()[[start, stop]].tolist()
        entries = {"values": self.values[first:last], "offsets": self.offsets[first:last]}
        return self._with_rows(
            stop - start, last - first, counts=self.counts[start:stop], **entries
        )

    def damage(self) -> str | None:
        if (total := int(self.counts.sum())) != self.size:
            return f"counts add up to {total}, not {self.size}"
        rows, columns = self.positions(self.counts, self.offsets)
        if (self.offsets >= BLOCK).any() or (columns >= self.width).any():
            return "offsets are out of range"
        if ((rows.long() * self.width + columns).diff() <= 0).any():
            return "offsets are out of order"
        return super().damage()


# Codes 0 to 15 stand for -7.5 to 7.5.
MIDPOINT = 7.5
# A channel's scale is one byte e, and stands for 2 ** (-e / STEPS_PER_OCTAVE).
STEPS_PER_OCTAVE = 8
# Up to this rank, unpacked factors are about as fast as the kernel, exact, and run on any device.
LARGEST_PLAIN_RANK = 40
# More tokens than this are a prompt and no decoding step, so unpacking once costs them little.
MOST_DECODED = 256


def unpack_planes(packed: Tensor, bits: int, length: int) -> Tensor:
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.cat(parts, dim=-1)[..., :length]


def channel_scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() / -STEPS_PER_OCTAVE)


def levels(packed: Tensor, bits: int, length: int) -> Tensor:
    """The codes in fp32, centred on zero."""
    return unpack_planes(packed, bits, length).float().sub_((2**bits - 1) / 2)


def packed_matmul(x: Tensor, codes: Tensor, bits: int, width: int, transposed: bool) -> Tensor:
    """x @ levels.T in float32, or x @ levels if `transposed`. A row has `width` levels."""
    if (product := launch(x, codes, bits, width, transposed)) is not None:
        return product
    return linear(x.float(), as_linear(levels(codes, bits, width), transposed))


def while_decoding(packed: Product, delta: Delta, transposed: bool) -> Product:
    return lambda x: packed(x) if len(x) <= MOST_DECODED else delta.product(transposed, x)(x)


class Int4Matrix:
    """Multiplies by (codes - 7.5) * scales[:, None], in bfloat16, with torch's CPU kernel.

    The kernel is private API. It is used only if it passes a check, and its layout is never saved.
    """

    GROUP_SIZES = (256, 128, 64, 32)

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.group = next(size for size in self.GROUP_SIZES if codes.shape[1] % size == 0)
        convert = torch._convert_weight_to_int4pack_for_cpu
        # In pieces: whole matrices of int32 codes leave holes in the heap that stay resident.
        self.packed = torch.cat([convert(rows.int().contiguous(), 1) for rows in codes.split(64)])
        # The kernel computes (code - 8) * scale + zero.
        table = torch.stack([scales, scales / 2], dim=-1).bfloat16()
        self.table = table.expand(codes.shape[1] // self.group, -1, -1).contiguous()
        self.nbytes = self.packed.nbytes + self.table.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm_for_cpu(x, self.packed, self.group, self.table)


@functools.cache
def int4_matrix_works() -> bool:
    codes = (torch.arange(160 * 32, device="cpu") % 13).view(160, 32)
    try:
        matrix = Int4Matrix(codes, torch.ones(160, device="cpu"))
        result = matrix(torch.eye(32, dtype=torch.bfloat16, device="cpu"))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(result.float(), codes.T.float() - MIDPOINT)


def int4_matrix_takes(like: Tensor, inputs: int, outputs: int) -> bool:
    return like.device.type == "cpu" and inputs % 32 == outputs % 16 == 0 and int4_matrix_works()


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

    def scales(self) -> Sequence[Tensor]:
        return channel_scales(self.exponents).split([self.height, self.width])

    def factors(self) -> tuple[Tensor, Tensor]:
        rows, columns = self.scales()
        left = levels(self.left, 4, self.height).mul_(rows)
        right = levels(self.right, 4, self.width).mul_(columns)
        return left.T, right.mul_(self.strengths[:, None])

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

        def apply(x: Tensor) -> Tensor:
            down, up = levels(first, 4, len(inputs)), levels(second, 4, len(outputs))
            return ((x.float() * inputs) @ down.T * strengths @ up).mul_(outputs)

        return apply

    @property
    def decodes_exactly(self) -> bool:  # type: ignore[override]
        return self.size <= LARGEST_PLAIN_RANK

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        if self.decodes_exactly:
            path = LowRankProduct.of(*self.factors(), transposed, like)
            return path, path.nbytes
        (first, inputs), (second, outputs) = self.sides(transposed)
        if gpu_kernel_takes(like):
            first, inputs, second, outputs, strengths = (
                own.to(like.device) for own in (first, inputs, second, outputs, self.strengths)
            )

            def apply(x: Tensor) -> Tensor:
                inner = packed_matmul(x * inputs, first, 4, len(inputs), False).mul_(strengths)
                return packed_matmul(inner, second, 4, len(outputs), True).mul_(outputs)

            return while_decoding(apply, self, transposed), self.nbytes
        if not int4_matrix_takes(like, len(inputs), len(outputs)):
            return self.product(transposed, like), self.nbytes
        # The rank is the second product's inner size, which the kernel wants in multiples of 32.
        spare = -self.size % 32
        first = pad(unpack_planes(first, 4, len(inputs)), (0, 0, 0, spare))
        second = pad(unpack_planes(second, 4, len(outputs)), (0, 0, 0, spare))
        down, up = Int4Matrix(first, pad(self.strengths, (0, spare))), Int4Matrix(second.T, outputs)
        inputs = inputs.bfloat16()
        return lambda x: up(down(x.bfloat16() * inputs)), down.nbytes + up.nbytes

    def left_codes(self, rows: Tensor) -> Tensor:
        """[rank, len(rows)]: the left factor's codes for some rows of the matrix."""
        half = self.left.shape[1]
        return (self.left[:, rows % half] >> (rows // half * 4)) & 15

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        wanted = ids.flatten().to(self.left.device)
        codes = self.left_codes(wanted)
        left = (codes.T - MIDPOINT) * self.strengths * channel_scales(self.exponents[wanted, None])
        if gpu_kernel_takes(left) and len(wanted) <= MOST_DECODED:
            rows = packed_matmul(left, self.right, 4, self.width, True)
        else:
            rows = left @ levels(self.right, 4, self.width)
        rows *= channel_scales(self.exponents[self.height :])
        return rows.view(*ids.shape, self.width).to(centre.device)

    def rows(self, start: int, stop: int) -> Self:
        count = stop - start
        codes = self.left_codes(torch.arange(start, stop, device=self.left.device)).byte()
        low, high = pad(codes, (0, count % 2)).chunk(2, dim=1)
        exponents = torch.cat([self.exponents[start:stop], self.exponents[self.height :]])
        return self._with_rows(count, self.size, left=low | high << 4, exponents=exponents)


def unshifted_planes(packed: Tensor, bits: int) -> Tensor:
    """The codes in fp32, each still multiplied by the value of its place in the byte."""
    masks = packed.new_tensor([(2**bits - 1) << shift for shift in range(0, 8, bits)])
    planes = packed.new_empty(len(packed), len(masks), packed.shape[1], dtype=torch.float32)
    planes.transpose(0, 1).copy_(packed & masks[:, None, None])
    return planes.flatten(1)


class Grid(Delta):
    """Levels one apart around zero, times the row's step and the column's scale. `size` is bits."""

    encoding = "grid"
    decodes_exactly = False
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

    def lookup(self, ids: Tensor, centre: Tensor) -> Tensor:
        ids = ids.to(self.codes.device)
        rows = levels(self.codes[ids], self.size, self.width).mul_(
            self.steps[ids][..., None].float()
        )
        return rows.mul_(channel_scales(self.exponents)).to(centre.device)

    def dense(self, centre: Tensor) -> Tensor:
        return self.lookup(torch.arange(self.height), centre).view(self.shape)

    def rows(self, start: int, stop: int) -> Self:
        own = {"codes": self.codes[start:stop], "steps": self.steps[start:stop]}
        return self._with_rows(stop - start, self.size, **own)

    def sides(self, transposed: bool, device: torch.device) -> list[Tensor]:
        """The scales of the inputs, then of the outputs."""
        sides = [channel_scales(self.exponents).to(device), self.steps.float().to(device)]
        return sides[::-1] if transposed else sides

    def product(self, transposed: bool, like: Tensor) -> Product:
        codes, (inputs, outputs) = self.codes.to(like.device), self.sides(transposed, like.device)
        if transposed:
            return lambda x: ((x * inputs) @ levels(codes, self.size, self.width)).mul_(outputs)
        # Shifting and centring the inputs costs far less than doing so to every code.
        midpoint, length = (2**self.size - 1) / 2, codes.shape[1]
        places = torch.arange(self.width, device=like.device) // length * self.size
        shifted = inputs / 2**places

        def apply(x: Tensor) -> Tensor:
            scaled, offsets = x * shifted, (x * inputs).sum(1, keepdim=True).mul_(-midpoint)
            # In pieces, so that a head's codes are never all unpacked.
            pieces = [
                offsets.addmm(scaled, unshifted_planes(piece, self.size)[:, : self.width].T)
                for piece in codes.split(2048)
            ]
            return (pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)).mul_(outputs)

        return apply

    def decoding_product(self, transposed: bool, like: Tensor) -> tuple[Product, int]:
        inputs, outputs = self.sides(transposed, like.device)
        if gpu_kernel_takes(like):
            packed = self.codes.to(like.device), self.size, self.width, transposed

            def apply(x: Tensor) -> Tensor:
                return packed_matmul(x * inputs, *packed).mul_(outputs)

            return while_decoding(apply, self, transposed), self.nbytes
        if not int4_matrix_takes(like, len(inputs), len(outputs)):
            return self.product(transposed, like), self.nbytes
        # As 4-bit codes, whose levels lie around 7.5.
        codes = unpack_planes(self.codes, self.size, self.width) + (8 - 2 ** (self.size - 1))
        matrix, inputs = Int4Matrix(as_linear(codes, transposed), outputs), inputs.bfloat16()
        return lambda x: matrix(x.bfloat16() * inputs), matrix.nbytes
