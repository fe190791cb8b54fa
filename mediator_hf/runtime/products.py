"""Multiply by a delta as a linear layer's weight, in plain PyTorch, and find faster kernels.

Each encoding has one exact product. While a model generates on a CPU, the heavy encodings go
through torch's 4-bit kernel instead, which is several times faster and computes in bfloat16.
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
from torch.nn.functional import linear, pad
from transformers.utils import logging

from .deltas import MIDPOINT, Delta, Factors, Grid, Int4Factors, Whole, levels, unpack_planes

# Raise this, and the same name in kernels/__init__.py, at any change that the kernels would see.
SEAM_VERSION = 2
# Up to this rank, unpacked factors are small, exact and as fast as torch's 4-bit kernel.
LARGEST_UNPACKED_RANK = 40
# A grid is unpacked in pieces of this many rows, so that an output head never is all at once.
GRID_ROWS = 2048


class Product(NamedTuple):
    """`multiply` maps inputs [tokens, inputs] to a delta's share of the outputs [tokens, outputs].

    It holds `nbytes` of memory, but never the delta itself, which a cache would then keep alive.
    For the kernels, it also shows what it multiplies by: unpacked `factors` [inputs, rank] and
    [rank, outputs], or a copy of the delta that is still `packed`.
    """

    multiply: Callable[[Tensor], Tensor]
    nbytes: int
    factors: tuple[Tensor, Tensor] | None = None
    packed: Delta | None = None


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
        return Product(unpack_and_multiply, delta.nbytes, packed=delta)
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

    return Product(multiply, delta.nbytes, packed=delta)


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
        self.group = next(size for size in (256, 128, 64, 32) if codes.shape[1] % size == 0)
        convert = torch._convert_weight_to_int4pack_for_cpu
        # Whole matrices of int32 codes would leave holes in the heap that stay resident.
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


def int4_product(delta: Any, transposed: bool, like: Tensor) -> Product:
    """Return a heavy delta's product through torch's 4-bit CPU kernel, or its exact one."""
    rows, columns = delta.scales()
    input_scales, output_scales = (rows, columns) if transposed else (columns, rows)
    fits = len(input_scales) % 32 == 0 and len(output_scales) % 16 == 0
    if not fits or not int4_matrix_works():
        return exact_product(delta, transposed, like)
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
