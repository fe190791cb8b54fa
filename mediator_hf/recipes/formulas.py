"""Write the published method's formulas as functions of tensors."""

from collections.abc import Iterable, Sequence
from statistics import fmean, pstdev

import numpy as np
import torch
from torch import Tensor


def denoise(task_vector: Tensor) -> Tensor:
    """Zero the entries within one standard deviation of the tensor's mean."""
    offsets = task_vector - task_vector.mean()
    deviation = offsets.square().mean().sqrt()
    return task_vector * (offsets.abs_() >= deviation)


def sign_conflicts(task_vectors: Iterable[Tensor]) -> int:
    """Count the positions with opposite signs, over all pairs of experts."""
    positive, negative = torch.zeros((), dtype=torch.int16), torch.zeros((), dtype=torch.int16)
    for task_vector in task_vectors:
        positive, negative = positive + (task_vector > 0), negative + (task_vector < 0)
    return int((positive.int() * negative).sum())


def conflicted_layers(conflicts: Sequence[float]) -> list[int]:
    """Return the layers whose conflict is at least the mean plus one standard deviation."""
    threshold = fmean(conflicts) + pstdev(conflicts)
    # A layer exactly at the threshold must not be lost to rounding.
    return [
        layer for layer, conflict in enumerate(conflicts) if conflict >= threshold * (1 - 1e-12)
    ]


def running_mean(tensors: Iterable[Tensor]) -> Tensor:
    """Return the mean, holding one tensor at a time."""
    remaining = iter(tensors)
    total, count = next(remaining).clone(), 1
    for tensor in remaining:
        total += tensor
        count += 1
    return total.div_(count)


def largest(scores: Tensor, density: float) -> Tensor:
    """Return a mask of the `density` share of highest scores. Ties go to the first entries."""
    flat, count = scores.flatten(), round(density * scores.numel())
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    if count == len(flat):
        return torch.ones_like(scores, dtype=torch.bool)
    cut = _kth_smallest(flat, len(flat) - count)
    kept = flat >= cut
    if excess := int(kept.count_nonzero()) - count:
        kept[(flat == cut).nonzero()[-excess:, 0]] = False
    return kept.view(scores.shape)


def _kth_smallest(values: Tensor, index: int) -> float:
    if values.device.type == "cpu" and values.dtype == torch.float32:
        # NumPy selects with vector instructions, which torch does not.
        return float(np.partition(values.detach().numpy(), index)[index])
    return float(values.kthvalue(index + 1).values)
