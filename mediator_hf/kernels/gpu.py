"""Multiply by packed codes on a GPU, with no unpacked copy of them.

The kernel is written in Triton, which torch's CUDA builds bring along on Linux. Deltas are
recognised by their `encoding`, since trust_remote_code makes other copies of the classes.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

TOKEN_BLOCK, OUTPUT_BLOCK, INNER_BLOCK = 16, 32, 128
# Factors up to this rank are so small that they may as well be kept unpacked.
LARGEST_PLAIN_RANK = 40
# More tokens than this are a prompt and no decoding step, so unpacking once costs them little.
MOST_TOKENS = 256
# A channel's scale is stored as one byte e, which stands for 2 ** (-e / STEPS_PER_OCTAVE).
STEPS_PER_OCTAVE = 8


if triton is not None:

    @triton.jit
    def multiply(  # type: ignore[no-untyped-def]
        x, codes, y, tokens, inputs, outputs, length,
        BITS: tl.constexpr, TRANSPOSED: tl.constexpr,
        TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INNER: tl.constexpr,
    ):  # fmt: skip
        """Write one block of TOKENS by OUTPUTS of the product of `x` with the codes' levels.

        Column c of a row of codes is in plane c // length of byte c % length.
        """
        token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
        sums = tl.zeros((TOKENS, OUTPUTS), dtype=tl.float32)
        for start in range(0, inputs, INNER):
            inner = start + tl.arange(0, INNER)
            has_input = (token < tokens) & (inner[None, :] < inputs)
            values = tl.load(x + token * inputs + inner[None, :], mask=has_input, other=0.0)
            if TRANSPOSED:
                row, column = inner[:, None], output
            else:
                row, column = output, inner[:, None]
            has_code = (inner[:, None] < inputs) & (output < outputs)
            byte = codes + row.to(tl.int64) * length + column % length
            packed = tl.load(byte, mask=has_code, other=0).to(tl.int32)
            top = (1 << BITS) - 1
            code = (packed >> (column // length * BITS)) & top
            sums += tl.dot(values, code.to(tl.float32) - top / 2)
        tl.store(y + token * outputs + output, sums, mask=(token < tokens) & (output < outputs))


def kernel_takes(x: Tensor) -> bool:
    """Return whether Triton can read `x`, of which no gradient may be wanted."""
    # Triton's interpreter runs the same kernel on a CPU.
    reachable = x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    return reachable and triton is not None and not x.requires_grad


def launch(x: Tensor, codes: Tensor, bits: int, width: int, transposed: bool) -> Tensor | None:
    """Return x @ levels.T in float32, or x @ levels if `transposed`. A row has `width` levels.

    Return None if the kernel does not run on this machine, which is logged the first time.
    """
    global triton
    if triton is None:
        return None
    x, outputs = x.float().contiguous(), width if transposed else len(codes)
    y = x.new_empty(len(x), outputs)
    grid = -(-outputs // OUTPUT_BLOCK), -(-len(x) // TOKEN_BLOCK)
    sizes = len(x), x.shape[1], outputs, codes.shape[1]
    blocks = TOKEN_BLOCK, OUTPUT_BLOCK, INNER_BLOCK
    try:
        with torch.cuda.device_of(x):
            multiply[grid](x, codes, y, *sizes, bits, transposed, *blocks)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's and its compilers' errors share no base class.
        triton = None
        logging.get_logger("transformers").warning(
            "Mediator will run more slowly on this GPU: Triton could not launch its kernel, for "
            f"which it needs a C compiler and Python.h. {error!r}"
        )
        return None
    return y


def packed_product(
    delta: Any, transposed: bool, device: torch.device
) -> Callable[[Tensor], Tensor | None] | None:
    """Return a function from x [tokens, inputs] to its float32 product with the delta.

    Return None for a delta that is better left to torch. The function itself returns None for a
    long prompt, or if Triton fails. A `transposed` layer stores its weight as [inputs, outputs].
    """
    is_grid = delta.encoding == "grid"
    if not is_grid and (delta.encoding != "int4" or delta.size <= LARGEST_PLAIN_RANK):
        return None
    scales = torch.exp2(delta.exponents.to(device, torch.float32) / -STEPS_PER_OCTAVE)
    if is_grid:
        row_scales, column_scales = delta.steps.to(device, torch.float32), scales
    else:
        row_scales, column_scales = scales.split([delta.height, delta.width])
    input_scales, output_scales = (
        (row_scales, column_scales) if transposed else (column_scales, row_scales)
    )
    # Each stage is the arguments of `launch` after x, and then the scales of its outputs.
    if is_grid:
        stages = [(delta.codes.to(device), delta.size, delta.width, transposed, output_scales)]
    else:
        first, second = (delta.left, delta.right) if transposed else (delta.right, delta.left)
        stages = [
            (first.to(device), 4, len(input_scales), False, delta.strengths.to(device)),
            (second.to(device), 4, len(output_scales), True, output_scales),
        ]

    def product(x: Tensor) -> Tensor | None:
        if not 0 < len(x) <= MOST_TOKENS:
            return None
        x = x * input_scales
        for codes, bits, width, along_rows, stage_scales in stages:
            if (y := launch(x, codes, bits, width, along_rows)) is None:
                return None
            x = y.mul_(stage_scales)
        return x

    return product
