"""Turn many embeddings into a few directions, none of which gives one of them away."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# At least this many distinct prompts stand behind a stored direction, so none can be recovered.
GROUP = 4
# Few vectors have poor local optima, and are cheap to group again from another start.
FEW_VECTORS, STARTS = 64, 3
MOST_PASSES, LEAST_GAIN = 10, 1e-4
# Weighing this many swaps together takes little longer than weighing one.
SWAPS_AT_ONCE = 1024


def group_sums(vectors: Tensor, most: int) -> Tensor:
    """Split unit vectors into at most `most` equal groups of similar ones, and sum each group."""
    count = max(1, min(most, len(vectors) // GROUP))
    starts = STARTS if len(vectors) <= FEW_VECTORS and count > 1 else 1
    tried = (group_numbers(vectors, count, seed) for seed in range(starts))
    sums = (one_hot(numbers, count).float().T @ vectors for numbers in tried)
    return max(sums, key=lambda each: float(each.norm(dim=1).sum()))


def group_numbers(vectors: Tensor, count: int, seed: int = 0) -> Tensor:
    """Return each unit vector's group. Vectors are only ever swapped, so no group shrinks."""
    cosines = vectors @ vectors.T
    start = torch.randperm(len(cosines), generator=torch.Generator().manual_seed(seed)) % count
    # The steps are tiny, and so are several times quicker in NumPy.
    gram, group, rows = cosines.numpy(), start.numpy(), torch.arange(len(cosines)).numpy()
    # This is each vector's product with each group's sum.
    pull = gram @ one_hot(start, count).float().numpy()
    at_home, stride = pull[rows, group], max(1, SWAPS_AT_ONCE // len(group))
    for _ in range(MOST_PASSES):
        before, first = group.copy(), 0
        while first < len(group):
            # Weigh the swaps of the next few vectors, and make the best of the first that gains.
            few = slice(first, first + stride)
            gain = pull[few].take(group, 1) - at_home[few, None] + pull.T[group[few]] - at_home
            gain = (gain + 2 - 2 * gram[few]) * (group != group[few, None])
            row, other = divmod((gain > LEAST_GAIN).argmax(), len(group))
            if not gain[row, other] > LEAST_GAIN:
                first += stride
                continue
            one, other = first + row, gain[row].argmax()
            pull[:, group[one]] += gram[other] - gram[one]
            pull[:, group[other]] += gram[one] - gram[other]
            group[one], group[other] = group[other], group[one]
            at_home, first = pull[rows, group], one + 1
        if (before == group).all():
            break
    return torch.from_numpy(group)


def as_int8(directions: Tensor) -> Tensor:
    """Return rows in int8. Each keeps its direction, but not its length."""
    largest = directions.abs().amax(1, keepdim=True).clamp(min=1e-9)
    return (127 * directions / largest).round().to(torch.int8)
