"""Round a matrix to a few levels, so that its errors fall where they cost the least.

This is ADMM between two sets: the matrices on the grid, and those that do what the original does.
Unlike GPTQ it weighs both sides of the matrix, and every entry can make up for every other.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mediator_hf.devices import quick_dtype
from mediator_hf.runtime.deltas import STEPS_PER_OCTAVE
from mediator_hf.runtime.sparse_delta import BLOCK

from .calibration.sensitivity import KroneckerFactor

# For each number of bits, these are distances between levels, in standard deviations. The first is
# near the best for a Gaussian, and the others suit longer tails.
STEP_CHOICES = {1: (1.85,), 2: (1.04,), 4: (0.32, 0.42, 0.55, 0.8)}
# The pull towards the grid grows between these two, as multiples of the typical cost of an error.
FIRST_PENALTY, LAST_PENALTY = 0.75, 1.7
OVER_RELAXATION = 1.3


def exponents_for(sizes: Tensor) -> Tensor:
    """Encode each channel's size as one byte, on a logarithmic scale down from the largest."""
    ratios = (sizes / sizes.max()).nan_to_num(1.0).log2() * -STEPS_PER_OCTAVE
    return ratios.round().clamp(0, 255).to(torch.uint8)


def nearest_levels(values: Tensor, bits: int) -> Tensor:
    """Round to the nearest of 2 ** bits levels, which lie 1 apart and evenly around 0."""
    return _to_levels_(values.clone(), bits)


def _to_levels_(values: Tensor, bits: int) -> Tensor:
    top = (2**bits - 1) / 2
    return values.floor_().add_(0.5).clamp_(-top, top)


def in_steps(vectors: Tensor, scales: Tensor, side: KroneckerFactor, bits: int) -> Tensor:
    """Return `vectors`, [count, channels], in units in which the levels lie 1 apart.

    Each channel is divided by its entry of `scales`. Each vector is then divided by the step that
    leaves it the least error, as `side` weighs the channels.
    """
    units = normalize(vectors / scales, dim=1, eps=1e-30).mul_(len(scales) ** 0.5)
    if len(choices := STEP_CHOICES[bits]) == 1:
        return units.div_(choices[0])
    costs = (scales * side.scales).square()
    errors = [
        _to_levels_(units / step, bits).mul_(step).sub_(units).square_() @ costs for step in choices
    ]
    return units.div_(units.new_tensor(choices)[torch.stack(errors).argmin(0), None])


def _cheap_part_(
    errors: Tensor, columns: KroneckerFactor, rows: KroneckerFactor | None, penalty: float
) -> Tensor:
    """Keep a share penalty / (penalty + cost) of the errors in each direction, in place.

    `errors` is [rows, columns]. Without `rows`, only the directions of the columns cost more.
    """

    def kept(cost: Tensor) -> Tensor:
        return penalty / (penalty + cost)

    plain, dtype = penalty / (penalty + 1), errors.dtype
    by_column, along = kept(columns.eigenvalues) - plain, errors @ columns.directions.T
    if rows is None:
        return errors.addmm_(along.mul_(by_column.to(dtype)), columns.directions, beta=plain)
    by_row = kept(rows.eigenvalues[:, None]) - plain
    both = kept(rows.eigenvalues[:, None] * columns.eigenvalues) - plain - by_row - by_column
    across = (rows.directions @ errors).mul_(by_row.to(dtype))
    corner = (rows.directions @ along).mul_(both.to(dtype))
    along.mul_(by_column.to(dtype)).addmm_(rows.directions.T, corner)
    left, right = torch.cat([along, rows.directions.T], 1), torch.cat([columns.directions, across])
    return errors.addmm_(left, right, beta=plain)


def rounded(
    units: Tensor,
    bits: int,
    iterations: int,
    columns: tuple[Tensor, KroneckerFactor],
    rows: tuple[Tensor, KroneckerFactor] | None = None,
) -> Tensor:
    """Return levels, [rows, columns], whose difference from `units` costs little.

    `columns` and `rows` each give what that side's channels are multiplied by, and the factor that
    says what they cost. Without `rows`, each row is rounded by itself.
    """
    sides = [columns, rows] if rows and len(rows[1].directions) else [columns]
    if not any(len(factor.directions) for _, factor in sides):
        return nearest_levels(units, bits)
    dtype = quick_dtype(units)
    steps = [
        normalize(scales * factor.scales, dim=0, eps=1e-30).clamp(min=1e-12)
        for scales, factor in sides
    ]
    step = (steps[0] if len(sides) == 1 else steps[0] * steps[1][:, None]).to(dtype)
    factors = [replace(factor, directions=factor.directions.to(dtype)) for _, factor in sides]
    typical = factors[0].geometric_mean * (factors[1].geometric_mean if len(sides) > 1 else 1)
    growth = (LAST_PENALTY / FIRST_PENALTY) ** (1 / iterations)
    target = units.to(dtype)
    position, levels, errors = target.clone(), torch.empty_like(target), torch.empty_like(target)
    for iteration in range(iterations):
        dual = position.sub_(_to_levels_(levels.copy_(position), bits))
        torch.sub(levels, target, out=errors).sub_(dual).mul_(step)
        penalty = typical * FIRST_PENALTY * growth**iteration
        _cheap_part_(errors, factors[0], factors[1] if len(sides) > 1 else None, penalty)
        faithful = torch.addcdiv(target, errors, step, out=errors)
        torch.add(levels.lerp_(faithful, OVER_RELAXATION), dual, alpha=1 / growth, out=position)
    return _to_levels_(position, bits).float()


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes, [rows, columns], into bytes shaped [rows, ceil(columns * bits / 8)].

    Each row is cut into 8 / bits equal parts, and part k goes in bits k * bits and up.
    """
    parts = pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, dim=1)
    packed = parts[0].clone(memory_format=torch.contiguous_format)
    for k, part in enumerate(parts[1:], 1):
        packed.add_(part, alpha=2 ** (k * bits))
    return packed


def pack_positions(rows: Tensor, columns: Tensor, height: int, width: int) -> dict[str, Tensor]:
    """Return a sparse delta's `offsets` and `counts`, for entries that are in row-major order."""
    blocks = math.ceil(width / BLOCK)
    counts = torch.bincount(rows * blocks + columns // BLOCK, minlength=height * blocks)
    return {"offsets": (columns % BLOCK).byte(), "counts": counts.view(height, blocks).byte()}
