"""Find the experts that lie close together in a router, which needs no held-out prompts."""

from collections.abc import Sequence

import torch
from torch.nn.functional import normalize

from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.topic_scores import Topic

# With the default encoder, close rewordings of a description lie above this cosine, and
# neighbouring subjects below it.
ALIKE = 0.75
NEAREST = 3


def alike_pairs(topics: Sequence[Topic]) -> list[tuple[str, str]]:
    """Return the names of each two experts whose stored directions point nearly the same way.

    One of the two must be among the other's nearest, so that a crowd gives no square of pairs.
    """
    if not (experts := [topic for topic in topics if topic.name != BASE_NAME]):
        return []
    middles = normalize(torch.stack([topic.directions.mean(0) for topic in experts]))
    nearest = (middles @ middles.T).fill_diagonal_(-1).topk(min(NEAREST, len(experts)))
    rows, ranks = (nearest.values >= ALIKE).nonzero(as_tuple=True)
    found = zip(rows.tolist(), nearest.indices[rows, ranks].tolist(), strict=True)
    pairs = sorted({(min(pair), max(pair)) for pair in found})
    return [(experts[first].name, experts[second].name) for first, second in pairs]
