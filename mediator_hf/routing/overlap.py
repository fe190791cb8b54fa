"""Finds the experts that lie close together in a topic router, which needs no held-out prompts."""

from collections.abc import Sequence
from itertools import combinations

from torch.nn.functional import normalize

from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.topic_router import Topic

# With the default encoder, close rewordings of a description lie above this cosine, and
# neighbouring subjects below it.
ALIKE = 0.8


def alike_pairs(topics: Sequence[Topic]) -> list[tuple[str, str]]:
    directions = {
        own.name: normalize(normalize(own.centres.float()).mean(0), dim=0)
        for own in topics
        if own.name != BASE_NAME
    }
    return [
        (a, b) for a, b in combinations(directions, 2) if directions[a] @ directions[b] >= ALIKE
    ]
