"""Products on packed 4-bit factors with torch's CPU kernel.

The kernel is private API. It is used only if it passes a check, and its layout is never saved.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

# Maps inputs [tokens, in] and the centre's weight to the change in a linear layer's output.
Product = Callable[[Tensor, Tensor], Tensor]

GROUP_SIZES = (256, 128, 64, 32)
OUTPUT_MULTIPLE = 16
# Packing needs int32 codes. Whole matrices of them leave holes in the heap that stay resident.
PACKED_ROWS = 64


def pack(codes: Tensor, scales: Tensor) -> tuple[Tensor, int, Tensor]:
    """The kernel's arguments for the matrix (codes - 7.5) * scales[:, None]."""
    group = next(size for size in GROUP_SIZES if codes.shape[1] % size == 0)
    convert = torch._convert_weight_to_int4pack_for_cpu
    packed = torch.cat([convert(rows.int().contiguous(), 1) for rows in codes.split(PACKED_ROWS)])
    # The kernel computes (code - 8) * scale + zero.
    table = torch.stack([scales, scales / 2], dim=-1).bfloat16()
    return packed, group, table.expand(codes.shape[1] // group, -1, -1).contiguous()


@functools.cache
def kernel_works() -> bool:
    codes = (torch.arange(160 * 32, device="cpu") % 13).view(160, 32)
    identity = torch.eye(32, dtype=torch.bfloat16, device="cpu")
    try:
        arguments = pack(codes, torch.ones(160, device="cpu"))
        result = torch._weight_int4pack_mm_for_cpu(identity, *arguments)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.equal(result.float(), codes.T.float() - 7.5)


def kernel_takes(inputs: Tensor, outputs: Tensor) -> bool:
    return not (len(inputs) % GROUP_SIZES[-1] or len(outputs) % OUTPUT_MULTIPLE) and kernel_works()


def kernel_product(
    first: Tensor, second: Tensor, inputs: Tensor, strengths: Tensor, outputs: Tensor
) -> tuple[Product, int] | None:
    """x -> ((x * inputs) first.T * strengths) second * outputs, if the kernel takes the shapes."""
    if not kernel_takes(inputs, outputs):
        return None
    spare = -len(strengths) % GROUP_SIZES[-1]
    down, down_group, down_table = pack(pad(first, (0, 0, 0, spare)), pad(strengths, (0, spare)))
    up, up_group, up_table = pack(pad(second, (0, 0, 0, spare)).T, outputs)
    multiply, inputs = torch._weight_int4pack_mm_for_cpu, inputs.bfloat16()

    def apply(x: Tensor, centre: Tensor) -> Tensor:
        inner = multiply(x.bfloat16() * inputs, down, down_group, down_table)
        return multiply(inner, up, up_group, up_table)

    return apply, sum(tensor.nbytes for tensor in (down, down_table, up, up_table, inputs))


def kernel_matrix(codes: Tensor, inputs: Tensor, outputs: Tensor) -> tuple[Product, int] | None:
    """x -> (x * inputs) codes.T * outputs, if the kernel takes the shapes."""
    if not kernel_takes(inputs, outputs):
        return None
    packed, group, table = pack(codes, outputs)
    multiply, inputs = torch._weight_int4pack_mm_for_cpu, inputs.bfloat16()

    def apply(x: Tensor, centre: Tensor) -> Tensor:
        return multiply(x.bfloat16() * inputs, packed, group, table)

    return apply, packed.nbytes + table.nbytes + inputs.nbytes
