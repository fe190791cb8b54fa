"""Turn many embeddings into a few directions, none of which gives one of them away."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# At least this many distinct prompts stand behind a stored direction, so none can be recovered.
GROUP = 4
# Few vectors have poor local optima, and are cheap to group again from another start.
FEW_VECTORS, STARTS = 64, 8
MOST_PASSES, LEAST_GAIN = 10, 1e-4


def group_sums(vectors: Tensor, most: int) -> Tensor:
    """Split unit vectors into at most `most` equal groups of similar ones, and sum each group."""
    count = max(1, min(most, len(vectors) // GROUP))
    starts = STARTS if len(vectors) <= FEW_VECTORS and count > 1 else 1
    gram = vectors @ vectors.T
    tried = (
        one_hot(_groups(gram, count, seed), count).float().T @ vectors for seed in range(starts)
    )
    return max(tried, key=lambda sums: float(sums.norm(dim=1).sum()))


def _groups(cosines: Tensor, count: int, seed: int) -> Tensor:
    """Return each vector's group. Vectors are only ever swapped, so no group shrinks."""
    start = torch.randperm(len(cosines), generator=torch.Generator().manual_seed(seed)) % count
    # The steps are tiny, and so are several times quicker in NumPy.
    gram, group, rows = cosines.numpy(), start.numpy(), torch.arange(len(cosines)).numpy()
    # This is each vector's product with each group's sum.
    pull = gram @ one_hot(start, count).float().numpy()
    for _ in range(MOST_PASSES):
        before = group.copy()
        for one in range(len(group)):
            home = group[one]
            gain = pull[one, group] - pull[one, home] + pull[:, home] - pull[rows, group]
            gain = (gain + 2 - 2 * gram[one]) * (group != home)
            if gain[other := gain.argmax()] > LEAST_GAIN:
                pull[:, home] += gram[other] - gram[one]
                pull[:, group[other]] += gram[one] - gram[other]
                group[one], group[other] = group[other], home
        if (before == group).all():
            break
    return torch.from_numpy(group)


def as_int8(directions: Tensor) -> Tensor:
    """Return rows in int8. Each keeps its direction, but not its length."""
    largest = directions.abs().amax(1, keepdim=True).clamp(min=1e-9)
    return (127 * directions / largest).round().to(torch.int8)
