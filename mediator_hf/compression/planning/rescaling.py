"""Undo the shrinkage of an expert's low-rank deltas, by two numbers that are fitted on data.

Every truncated delta does a little less than it should, and all in the same direction. So the
components are scaled up: all of them by one amount, and the later ones by more.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# The first is added to the scale of every component. The second is added too by the last one.
ScaleCorrection = tuple[float, float]

NO_CORRECTION: ScaleCorrection = (0.0, 0.0)
PROBES: tuple[ScaleCorrection, ScaleCorrection] = ((0.1, 0.0), (0.0, 0.7))
# Beyond this many times a probe, the logits no longer move in a straight line.
REACH = 2.5
CHUNK = 16


def newton_step(teacher: Tensor, student: Tensor, moved: Sequence[Tensor]) -> Tensor:
    """Return how far to go from `student` towards each of `moved`, to come near the teacher.

    All are logits, [positions, vocabulary]. The result has one number for each of `moved`.
    """
    slope, curvature = torch.zeros(len(moved)), torch.zeros(len(moved), len(moved))
    for wanted, start, *ends in zip(
        *(logits.split(CHUNK) for logits in (teacher, student, *moved)), strict=True
    ):
        # Hidden tokens have logits of minus infinity.
        moves = (torch.stack(ends) - start).nan_to_num(0.0)
        probabilities = start.softmax(-1)
        moves -= (moves * probabilities).sum(-1, keepdim=True)
        slope += (moves.flatten(1) @ (wanted.softmax(-1) - probabilities).flatten()).cpu()
        curvature += ((moves * probabilities).flatten(1) @ moves.flatten(1).T).cpu()
    ridge = (1e-3 * curvature.trace() + 1e-12) * torch.eye(len(moved))
    step = torch.linalg.solve(curvature + ridge, slope)
    return step / (step.abs().max() / REACH).clamp(min=1)


def fit_correction(
    teacher: Tensor, logits_with: Callable[[ScaleCorrection], Tensor]
) -> tuple[ScaleCorrection, Tensor]:
    """Return the best correction, and an estimate of the logits that it gives."""
    student, moved = logits_with(NO_CORRECTION), [logits_with(probe) for probe in PROBES]
    step = newton_step(teacher, student, moved)
    level, ramp = (step @ torch.tensor(PROBES)).tolist()
    moves = (
        float(way) * (end - student).nan_to_num(0.0) for way, end in zip(step, moved, strict=True)
    )
    return (level, ramp), sum(moves, student)
