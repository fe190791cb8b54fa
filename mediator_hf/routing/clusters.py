"""Turns many embeddings into a few directions, none of which gives one of them away."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# The fewest distinct prompts behind a stored direction, so that none of them can be recovered.
GROUP = 4


def group_means(vectors: Tensor, most: int) -> Tensor:
    """Means of equal groups of similar vectors. Members are only swapped, so no group shrinks."""
    size, count = len(vectors), max(1, min(most, len(vectors) // GROUP))
    gram, rows, found = (vectors @ vectors.T).numpy(), torch.arange(size).numpy(), []
    # Few prompts have poor local optima, and are cheap to try again.
    for seed in range(8 if size <= 64 else 1):
        order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
        group, pull = (order % count).numpy(), gram @ one_hot(order % count, count).float().numpy()
        for _ in range(10):
            start = group.copy()
            for one in range(size):
                own = group[one]
                gain = pull[one, group] - pull[one, own] + pull[:, own] - pull[rows, group]
                gain = (gain + 2 - 2 * gram[one]) * (group != own)
                if gain[other := gain.argmax()] > 1e-4:
                    pull[:, own] += gram[other] - gram[one]
                    pull[:, group[other]] += gram[one] - gram[other]
                    group[one], group[other] = group[other], own
            if (start == group).all():
                break
        found.append(one_hot(torch.from_numpy(group), count).float().T @ vectors)
    return max(found, key=lambda sums: float(sums.norm(dim=1).sum()))


def as_int8(directions: Tensor) -> Tensor:
    largest = directions.abs().amax(1, keepdim=True).clamp(min=1e-9)
    return (127 * directions / largest).round().to(torch.int8)
