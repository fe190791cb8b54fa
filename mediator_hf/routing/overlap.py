"""Find the experts that lie close together in a router, which needs no held-out prompts."""

from collections.abc import Sequence
from itertools import combinations

from torch.nn.functional import normalize

from mediator_hf.options import BASE_NAME
from mediator_hf.runtime.topic_scores import Topic

# With the default encoder, close rewordings of a description lie above this cosine, and
# neighbouring subjects below it.
ALIKE = 0.75


def alike_pairs(topics: Sequence[Topic]) -> list[tuple[str, str]]:
    """Return the names of each two experts whose stored directions point nearly the same way."""
    middles = {
        topic.name: normalize(topic.directions.mean(0), dim=0)
        for topic in topics
        if topic.name != BASE_NAME
    }
    return [(a, b) for a, b in combinations(middles, 2) if middles[a] @ middles[b] >= ALIKE]
