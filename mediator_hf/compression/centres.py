"""Choose the weights that all experts share, as a weighted mean of the base and the experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

# The base counts for less than an expert, so that a lone expert becomes the centre itself.
BASE_WEIGHT = 0.5
STEPS = 100
# Leaving the base costs each adapter a full delta, so the summed distances must fall to this share.
WORTH_LEAVING_BASE = 0.8


def distances_from(mix: Tensor, gram: Tensor) -> Tensor:
    """Return the distance from the point sum(mix[i] * x[i]) to each x[i], shaped [points].

    `gram` is [points, points], and holds their inner products.
    """
    return (mix @ gram @ mix - 2 * gram @ mix + gram.diag()).clamp(min=0).sqrt()


def geometric_median(gram: Tensor, weights: Tensor) -> Tensor:
    """Return the mix, [points], that minimises the weighted distances, by Weiszfeld's method."""
    mix = weights / weights.sum()
    for _ in range(STEPS):
        pulls = weights / distances_from(mix, gram).clamp(min=1e-30)
        before, mix = mix, pulls / pulls.sum()
        if torch.equal(mix, before):
            break
    # The method only approaches a median that is one of the points.
    vertex = torch.eye(len(gram), dtype=gram.dtype)[distances_from(mix, gram).argmin()]
    costs = [weights @ distances_from(point, gram) for point in (vertex, mix)]
    return vertex if costs[0] <= costs[1] * (1 + 1e-6) else mix


def centre_mix(
    task_vectors: Sequence[Tensor], kind: str, base_is_expert: bool, has_adapters: bool = False
) -> list[float]:
    """Return the share of the centre that the base has, and then that of each expert.

    A task vector is an expert's weights less the base's, flattened. A sample of each will do.
    """
    count = len(task_vectors)
    base = [1.0] + [0.0] * count
    if kind == "base":
        return base
    if kind == "mean":
        return [0.0] + [1 / count] * count
    points = torch.stack([torch.zeros_like(task_vectors[0]), *task_vectors]).cpu().double()
    gram = points @ points.T
    base_weight = BASE_WEIGHT if base_is_expert else 0.0
    weights = torch.tensor([base_weight] + [1.0] * count, dtype=gram.dtype)
    median = geometric_median(gram, weights)
    saves_little = (
        weights @ distances_from(median, gram) > WORTH_LEAVING_BASE * weights @ gram.diag().sqrt()
    )
    return base if kind == "auto" and has_adapters and saves_little else median.tolist()
