"""Rounds vectors to a few levels, with error feedback as in GPTQ, a block of channels at a time."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mediator_hf.runtime.deltas import STEPS_PER_OCTAVE

from .sensitivity import KroneckerFactor

# By bits, the distance between levels in standard deviations: near the best for a Gaussian, which
# feedback widens, and then for longer tails.
STEP_CHOICES = {1: (1.7,), 2: (1.08,), 4: (0.34, 0.42, 0.55, 0.8)}


def exponents_for(sizes: Tensor) -> Tensor:
    """One byte for each channel's size against the largest."""
    ratios = (sizes / sizes.max()).nan_to_num(1.0).log2() * -STEPS_PER_OCTAVE
    return ratios.round().clamp(0, 255).to(torch.uint8)


def nearest_levels(values: Tensor, bits: int) -> Tensor:
    top = (2**bits - 1) / 2
    return values.floor().add_(0.5).clamp_(-top, top)


def rounded(vectors: Tensor, scales: Tensor, side: KroneckerFactor, bits: int = 4) -> Tensor:
    """Levels that, times `scales`, point as nearly along `vectors` as `side` measures."""
    units = normalize(vectors / scales, dim=1, eps=1e-30) * len(scales) ** 0.5
    costs = (scales * side.scales).square()
    steps = units.new_tensor(STEP_CHOICES[bits])
    errors = [
        (nearest_levels(units / step, bits) * step - units).square() @ costs for step in steps
    ]
    units /= steps[torch.stack(errors).argmin(0), None]
    if side.factor is None:
        return nearest_levels(units, bits)
    # Error feedback: channels that are yet to be rounded make up for those that have been.
    units, scales = units.index_select(1, side.order), scales[side.order]
    levels, missed = torch.empty_like(units), torch.empty_like(units)
    for start, stop, absorb in side.feedback:
        own, own_scales = units[:, start:stop], scales[start:stop]
        levels[:, start:stop] = nearest_levels(
            own.addcdiv(missed[:, stop:] @ absorb, own_scales), bits
        )
        missed[:, start:stop] = (own - levels[:, start:stop]) * own_scales
    return torch.empty_like(levels).index_copy_(1, side.order, levels)


def pack_planes(codes: Tensor, bits: int) -> Tensor:
    """Each row is cut into 8 / bits equal parts, and part k goes in bits k * bits and up."""
    parts = pad(codes, (0, -codes.shape[1] % (8 // bits))).chunk(8 // bits, dim=1)
    shifted = [part << (k * bits) for k, part in enumerate(parts)]
    return torch.stack(shifted).sum(0, dtype=torch.uint8)
