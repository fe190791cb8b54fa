"""Fit the part of a topic router that comes from public text, and is the same for any experts."""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mediator_hf.runtime.topic_router import TopicRouter

from .clusters import GROUP, as_int8, group_sums
from .public_text import anchor_texts, follow_ups

MOST_COMPONENTS, DIMENSIONS_PER_COMPONENT = 128, 4
PROBE_RIDGE = 0.003
# Dates, places and pleasantries say little of a topic, so follow-ups weigh more in the covariance.
FOLLOW_UP_WEIGHT = 0.5


def component_count(dimensions: int) -> int:
    """Return how many principal components are stored for embeddings of this size."""
    return min(MOST_COMPONENTS, max(1, dimensions // DIMENSIONS_PER_COMPONENT))


def background_directions(dimensions: int) -> int:
    """Return how many directions `fit_background` stores for embeddings of this size."""
    texts = anchor_texts(dimensions)
    anchors = len(texts.groups) + len(texts.everyday) // GROUP + len(texts.follow_ups) // GROUP
    return anchors + component_count(dimensions) + 2


def probe(positive: Tensor, negative: Tensor) -> Tensor:
    """Return the direction [size] from the negative vectors [count, size] to the positive ones.

    It comes from a ridge regression with an intercept, in which the two classes weigh the same.
    """
    classes = [pad(vectors, (0, 1), value=1.0) for vectors in (positive, negative)]
    moments = sum(rows.T @ rows / (2 * len(rows)) for rows in classes)
    ridge = PROBE_RIDGE * torch.eye(positive.shape[1] + 1)
    return torch.linalg.solve(moments + ridge, classes[0].mean(0) / 2)[:-1]


def fit_components(router: TopicRouter, public: Tensor, continuing: Tensor) -> None:
    """Store the principal components of public prompts and follow-ups, each [count, size]."""
    weights = 1 / len(public), FOLLOW_UP_WEIGHT / len(continuing)
    weighted = torch.cat([public * weights[0] ** 0.5, continuing * weights[1] ** 0.5])
    _, singular, right = torch.linalg.svd(weighted, full_matrices=False)
    count = component_count(public.shape[1])
    router.components = as_int8(right[:count])
    router.variances = (singular**2 * public.shape[1] / singular.square().sum())[:count].clone()


def fit_background(router: TopicRouter, states: Callable[[Sequence[str]], Tensor]) -> None:
    """Store the mean, components, anchors and probes of the public texts, which `states` embeds."""
    texts = anchor_texts(router.anchors.shape[1])
    groups, everyday_texts = texts.groups, texts.everyday
    pooled = states([*chain(*groups), *everyday_texts]), states(follow_ups())
    router.mean = normalize(pooled[0], dim=-1).mean(0)
    fit_components(router, *map(router.place, pooled))

    # The texts are placed again, since the components may now whiten them.
    public, continuing = map(router.place, pooled)
    *grouped, everyday = public.split([*map(len, groups), len(everyday_texts)])
    means = torch.stack([group.mean(0) for group in grouped])
    router.anchors = as_int8(torch.cat([means, group_sums(everyday, len(everyday))]))
    sample = router.place(states(texts.follow_ups))
    router.follow_ups = as_int8(group_sums(sample, len(sample)))

    requests, instructing = grouped[: len(texts.requests)], grouped[len(texts.requests) :]
    instruction = probe(torch.cat(instructing), torch.cat([*requests, everyday]))
    router.probes = as_int8(torch.stack([probe(continuing, public), instruction]))
    counts = {name: len(getattr(router, name)) for name in ("anchors", "follow_ups", "components")}
    router.settings = router.settings | counts


def discriminant(router: TopicRouter, vectors: Tensor) -> Tensor:
    """Return Fisher's direction from public text to the vectors, with half-shrunk covariance."""
    # The vectors have been whitened by one such power, and so will those that it is applied to.
    power = 1 - 2 * router.rule.whitening
    return as_int8(router.whitened(vectors.mean(0, keepdim=True), power, ridge=1.0))[0]
