"""Fit the part of a router that comes from public text, and is the same for any experts."""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from mediator_hf.runtime.trained_router import TrainedRouter

from .clusters import GROUP, as_int8, group_sums
from .public_text import anchor_texts

MOST_COMPONENTS, DIMENSIONS_PER_COMPONENT = 128, 4
# Dates, places and pleasantries say little of a topic, so follow-ups weigh more in the covariance.
FOLLOW_UP_WEIGHT = 0.5
PROBE_RIDGE = 0.003


def component_count(dimensions: int) -> int:
    """Return how many principal components whiten embeddings of this size."""
    return min(MOST_COMPONENTS, max(1, dimensions // DIMENSIONS_PER_COMPONENT))


def background_bytes(dimensions: int) -> int:
    """Return the most that `fit_background` stores for embeddings of this size."""
    texts = anchor_texts(dimensions)
    anchors = len(texts.groups) + len(texts.everyday) // GROUP + len(texts.follow_ups) // GROUP
    return dimensions * (anchors + 9) + (dimensions + 4) * component_count(dimensions)


def probe(positive: Tensor, negative: Tensor) -> Tensor:
    """Return weights [size + 1] that score `positive` vectors 1 and `negative` ones -1.

    They come from a ridge regression in which the two weigh the same. The last is its intercept.
    """
    classes = [pad(vectors, (0, 1), value=1.0) for vectors in (positive, negative)]
    moments = sum(rows.T @ rows / (2 * len(rows)) for rows in classes)
    ridge = PROBE_RIDGE * torch.eye(positive.shape[1] + 1)
    return torch.linalg.solve(moments + ridge, (classes[0].mean(0) - classes[1].mean(0)) / 2)


def fit_components(router: TrainedRouter, public: Tensor, continuing: Tensor) -> None:
    """Store the principal components of public prompts and follow-ups, each [count, size]."""
    weights = 1 / len(public), FOLLOW_UP_WEIGHT / len(continuing)
    weighted = torch.cat([public * weights[0] ** 0.5, continuing * weights[1] ** 0.5])
    _, singular, right = torch.linalg.svd(weighted, full_matrices=False)
    count = component_count(public.shape[1])
    router.components = as_int8(right[:count])
    router.variances = (singular**2 * public.shape[1] / singular.square().sum())[:count].clone()


def fit_background(router: TrainedRouter, states: Callable[[Sequence[str]], Tensor]) -> None:
    """Store the mean, components, anchors and probe of the public texts, which `states` embeds."""
    texts = anchor_texts(router.size)
    pooled = states([*chain(*texts.groups), *texts.everyday]), states(texts.follow_ups)
    router.mean = normalize(pooled[0][:, : len(router.mean)], dim=-1).mean(0)
    if router.whitening:
        fit_components(router, *map(router.place, pooled))
    public, continuing = map(router.place, pooled)
    *grouped, everyday = public.split([*map(len, texts.groups), len(texts.everyday)])
    means = torch.stack([group.mean(0) for group in grouped])
    router.anchors = as_int8(torch.cat([means, group_sums(everyday, len(everyday))]))
    router.follow_ups = as_int8(group_sums(continuing, len(continuing)))
    router.follow_up_probe = probe(continuing, public)
    counts = {name: len(getattr(router, name)) for name in ("anchors", "follow_ups", "components")}
    router.settings = router.settings | counts
