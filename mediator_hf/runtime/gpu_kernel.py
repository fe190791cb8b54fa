"""Multiplies by packed codes on a GPU, with no unpacked copy of them. torch ships with Triton."""

import os

import torch
from torch import Tensor
from transformers.utils import logging

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

TOKEN_BLOCK, OUTPUT_BLOCK, INNER_BLOCK = 16, 32, 128


if triton is not None:

    @triton.jit
    def multiply(  # type: ignore[no-untyped-def]
        x, codes, y, tokens, inputs, outputs, length,
        BITS: tl.constexpr, TRANSPOSED: tl.constexpr,
        TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INNER: tl.constexpr,
    ):  # fmt: skip
        """Column c of a row of codes is in plane c // length of byte c % length."""
        token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        output = (tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
        sums = tl.zeros((TOKENS, OUTPUTS), dtype=tl.float32)
        for start in range(0, inputs, INNER):
            inner = start + tl.arange(0, INNER)
            present = (token < tokens) & (inner[None, :] < inputs)
            values = tl.load(x + token * inputs + inner[None, :], mask=present, other=0.0)
            if TRANSPOSED:
                row, column = inner[:, None], output
            else:
                row, column = output, inner[:, None]
            present = (inner[:, None] < inputs) & (output < outputs)
            packed = tl.load(
                codes + row.to(tl.int64) * length + column % length, mask=present, other=0
            )
            top = (1 << BITS) - 1
            levels = ((packed.to(tl.int32) >> (column // length * BITS)) & top).to(
                tl.float32
            ) - top / 2
            sums += tl.dot(values, levels)
        tl.store(y + token * outputs + output, sums, mask=(token < tokens) & (output < outputs))


def gpu_kernel_takes(x: Tensor) -> bool:
    # Triton's interpreter runs the same kernel on a CPU.
    return (x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") and triton is not None


def launch(x: Tensor, codes: Tensor, bits: int, width: int, transposed: bool) -> Tensor | None:
    """Return the packed product, or None if the kernel does not run on this machine."""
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
