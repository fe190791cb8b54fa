"""Multiply by a delta as a linear layer's weight, in plain PyTorch, and find faster kernels.

Each encoding has one exact product. While a model generates, the heavy encodings go through
torch's 4-bit kernel instead, which unpacks nothing and computes in bfloat16.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, pad
from transformers.utils import logging

from .deltas import MIDPOINT, Delta, Factors, Grid, Int4Factors, Whole, levels, unpack_planes

# Raise this, and the same name in kernels/__init__.py, at any change that the kernels would see.
SEAM_VERSION = 2
# Up to this rank, unpacked factors are small, exact and as fast as torch's 4-bit kernel.
LARGEST_UNPACKED_RANK = 40
# A grid is unpacked in pieces of this many rows, so that an output head never is all at once.
GRID_ROWS = 2048
# An accelerator's 4-bit kernel is made for few tokens. For more, unpacking once costs little.
MOST_INT4_TOKENS = 256


class Product(NamedTuple):
    """`multiply` maps inputs [tokens, inputs] to a delta's share of the outputs [tokens, outputs].

    It holds `nbytes` of memory, but never the delta itself, which a cache would then keep alive.
    For the kernels, it also shows any unpacked `factors`, [inputs, rank] and [rank, outputs].
    """

    multiply: Callable[[Tensor], Tensor]
    nbytes: int
    factors: tuple[Tensor, Tensor] | None = None


def as_linear(matrix: Tensor, transposed: bool) -> Tensor:
    """Return `matrix` as [outputs, inputs]. A Conv1D stores its weight `transposed`."""
    return matrix.T if transposed else matrix


def is_heavy(delta: Delta) -> bool:
    """Say if the delta is too large to keep unpacked."""
    return isinstance(delta, Grid) or (
        isinstance(delta, Int4Factors) and delta.size > LARGEST_UNPACKED_RANK
    )


def exact_product(delta: Delta, transposed: bool, like: Tensor) -> Product:
    """Return the product for inputs with the dtype and device of `like`. It carries gradients."""
    return EXACT_PRODUCTS[delta.encoding](delta.copy_to(like.device), transposed, like)


def whole_product(delta: Whole, transposed: bool, like: Tensor) -> Product:
    """Multiply by the expert's weight itself. The caller must scale the centre's product down."""
    weight = as_linear(delta.tensor.to(like.dtype), transposed)
    return Product(lambda x: linear(x, weight), weight.nbytes)


def low_rank_product(delta: Factors | Int4Factors, transposed: bool, like: Tensor) -> Product:
    # Small factors underflow in float16, and on a CPU small products are slow in bfloat16.
    widen = like.dtype == torch.float16 or like.device.type == "cpu"
    dtype = torch.promote_types(like.dtype, torch.float32) if widen else like.dtype
    left, right = (factor.to(dtype) for factor in delta.factors())
    down, up = (left, right) if transposed else (right.T, left.T)
    # With one component a row in memory, torch multiplies a few tokens fastest.
    down, up = down.T.contiguous().T, up.contiguous()
    nbytes = down.nbytes + up.nbytes
    return Product(lambda x: x.to(dtype=dtype).mm(down).mm(up), nbytes, (down, up))


def int4_factors_product(delta: Int4Factors, transposed: bool, like: Tensor) -> Product:
    def unpack_and_multiply(x: Tensor) -> Tensor:
        return low_rank_product(delta, transposed, x).multiply(x)

    if is_heavy(delta):
        return Product(unpack_and_multiply, delta.nbytes)
    return low_rank_product(delta, transposed, like)


def grid_product(delta: Grid, transposed: bool, like: Tensor) -> Product:
    row_scales, column_scales = delta.scales()
    unpack = functools.partial(levels, bits=delta.size, length=delta.width)

    def multiply(x: Tensor) -> Tensor:
        if transposed:
            return (x.float() * row_scales) @ unpack(delta.codes) * column_scales
        scaled = x.float() * column_scales
        pieces = [linear(scaled, unpack(codes)) for codes in delta.codes.split(GRID_ROWS)]
        return torch.cat(pieces, dim=1) * row_scales

    def multiply_in_own_dtype(x: Tensor) -> Tensor:
        # The levels are scaled first, since in float16 their sums could overflow.
        parts = zip(delta.codes.split(GRID_ROWS), row_scales[:, None].split(GRID_ROWS), strict=True)
        pieces = (unpack(codes).mul_(rows).mul_(column_scales).to(x.dtype) for codes, rows in parts)
        if transposed:
            return x @ torch.cat(list(pieces))
        return torch.cat([linear(x, piece) for piece in pieces], dim=1)

    # An accelerator is many times faster in 16 bits, and a CPU often slower.
    return Product(multiply if like.device.type == "cpu" else multiply_in_own_dtype, delta.nbytes)


EXACT_PRODUCTS: dict[str, Callable[[Any, bool, Tensor], Product]] = {
    Whole.encoding: whole_product,
    Factors.encoding: low_rank_product,
    Int4Factors.encoding: int4_factors_product,
    Grid.encoding: grid_product,
}


class Int4Matrix:
    """Multiplies bfloat16 inputs by (codes [outputs, inputs] - 7.5) * scales [outputs, 1].

    torch's kernel is private, so it is used only if it passes a check. Its layout is never saved.
    """

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.outputs, self.spare = len(codes), -codes.shape[1] % 32
        if codes.is_cpu:
            convert = torch._convert_weight_to_int4pack_for_cpu
            # Whole matrices of int32 codes would leave holes in the heap that stay resident.
            pieces = [convert(rows.int().contiguous(), 1) for rows in codes.split(64)]
            self.packed = torch.cat(pieces)
        else:
            rows = 0, -self.outputs % 32
            codes, scales = pad(codes, (0, self.spare, *rows)), pad(scales, rows)
            pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous()
            self.packed = torch._convert_weight_to_int4pack(pairs, 2)
        self.group = next(size for size in (256, 128, 64, 32) if codes.shape[1] % size == 0)
        # The kernel computes (code - 8) * scale + zero.
        table = torch.stack([scales, scales / 2], dim=-1).bfloat16()
        self.table = table.expand(codes.shape[1] // self.group, -1, -1).contiguous()
        self.nbytes = self.packed.nbytes + self.table.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return torch._weight_int4pack_mm_for_cpu(x, self.packed, self.group, self.table)
        x = pad(x, (0, self.spare)) if self.spare else x.contiguous()
        return torch._weight_int4pack_mm(x, self.packed, self.group, self.table)[:, : self.outputs]


@functools.cache
def int4_matrix_works(device: torch.device, inputs: int) -> bool:
    """Say if torch's kernel is right for this many inputs, with one token and with several."""
    codes = (torch.arange(160 * inputs, device="cpu") % 13).byte().view(160, inputs)
    columns = torch.linspace(0, inputs - 1, 32, dtype=torch.float32, device="cpu").long()
    x, expected = one_hot(columns, inputs).bfloat16(), codes.T[columns].float() - MIDPOINT
    try:
        matrix = Int4Matrix(codes.to(device), torch.ones(160, device=device))
        found = [matrix(tokens.to(device)).cpu().float() for tokens in (x, x[-1:])]
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(found[0], expected) and torch.equal(found[1], expected[-1:])


def int4_product(delta: Any, transposed: bool, like: Tensor) -> Product:
    """Return a heavy delta's product through torch's 4-bit kernel, or else its exact one."""
    delta, on_cpu = delta.copy_to(like.device), like.device.type == "cpu"
    inputs, outputs = (delta.height, delta.width) if transposed else (delta.width, delta.height)
    inner_sizes = [inputs] if isinstance(delta, Grid) else [inputs, delta.size + -delta.size % 32]
    fits = not on_cpu or (inputs % 32 == 0 and outputs % 16 == 0)
    if not fits or not all(int4_matrix_works(like.device, size) for size in inner_sizes):
        return exact_product(delta, transposed, like)
    rounded = through_int4_matrices(delta, transposed)
    if on_cpu:
        return rounded
    exact = exact_product(delta, transposed, like)

    def multiply(x: Tensor) -> Tensor:
        return (rounded if len(x) <= MOST_INT4_TOKENS else exact).multiply(x)

    return Product(multiply, rounded.nbytes + exact.nbytes)


def through_int4_matrices(delta: Grid | Int4Factors, transposed: bool) -> Product:
    rows, columns = delta.scales()
    input_scales, output_scales = (rows, columns) if transposed else (columns, rows)
    input_scales = input_scales.bfloat16()
    if isinstance(delta, Grid):
        # Codes of fewer bits are moved to the middle of the 4-bit range.
        codes = unpack_planes(delta.codes, delta.size, delta.width) + (8 - 2 ** (delta.size - 1))
        matrix = Int4Matrix(as_linear(codes, transposed), output_scales)
        return Product(lambda x: matrix(x.bfloat16() * input_scales), matrix.nbytes)
    # The rank is the second product's inner size, which the kernel wants in multiples of 32.
    spare = -delta.size % 32
    left = pad(unpack_planes(delta.left, 4, delta.height), (0, 0, 0, spare))
    right = pad(unpack_planes(delta.right, 4, delta.width), (0, 0, 0, spare))
    first, second = (left, right) if transposed else (right, left)
    down = Int4Matrix(first, pad(delta.strengths, (0, spare)))
    up = Int4Matrix(second.T, output_scales)
    return Product(lambda x: up(down(x.bfloat16() * input_scales)), down.nbytes + up.nbytes)


def installed_kernels() -> Any:
    """Return the kernels of an installed mediator-hf, or None if this code is to run alone."""
    return None if os.environ.get("MEDIATOR_KERNELS") == "0" else find_kernels()


@functools.cache
def find_kernels() -> Any:
    """Return the kernels, unless they are missing, broken or made for another release's code."""
    warn = logging.get_logger("transformers").warning
    try:
        kernels = import_kernels()
        if kernels is None or kernels.SEAM_VERSION == SEAM_VERSION:
            return kernels
        warn(
            "This model's code and the installed mediator-hf are of different releases, so it runs "
            "without kernels. To use them, `import mediator_hf` before loading the model."
        )
    except Exception as error:  # A broken package may raise anything, and the model can do without.
        warn(f"The kernels of mediator-hf cannot be loaded, so this model runs without: {error!r}")
    return None


def import_kernels() -> Any:
    """Import mediator_hf.kernels, under another name unless the program has imported the package.

    Importing the package registers its model classes, which would then replace a repository's own.
    """
    package = importlib.util.find_spec("mediator_hf")
    if package is None or package.origin is None:
        return None
    if "mediator_hf" in sys.modules:
        return importlib.import_module("mediator_hf.kernels")
    name, path = "_mediator_hf_kernels", Path(package.origin).parent / "kernels" / "__init__.py"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
