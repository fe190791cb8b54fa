"""Tell a fine-tune from another model of the same architecture."""

import statistics
from collections.abc import Mapping

import torch

from mediator_hf.checkpoints.checkpoint import Checkpoint

# Independent weights are nearly orthogonal, so whatever their scale they lie at least 1 away.
MAX_DISTANCE = 0.9
_SAMPLES = 5


def sample_matrices(shapes: Mapping[str, torch.Size]) -> list[str]:
    """Return a few matrices spread over the model's depth. Norms look alike in any model."""
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    return matrices[:: max(1, len(matrices) // _SAMPLES)][:_SAMPLES]


def distances(
    base: Checkpoint, experts: Mapping[str, Checkpoint], names: list[str]
) -> dict[str, float]:
    """Return each expert's median of |expert - base| / |base| over the named tensors."""
    ratios: dict[str, list[float]] = {expert: [] for expert in experts}
    for name in names:
        origin = base.read(name).float()
        if norm := float(origin.norm()):
            for expert, checkpoint in experts.items():
                ratios[expert].append(
                    float(torch.dist(checkpoint.read(name).float(), origin)) / norm
                )
    return {expert: statistics.median(values or [0.0]) for expert, values in ratios.items()}
