"""Keep weights to which a route's deltas are already added, for the setting `fold_cache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def folded(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """Return the forward of a DeltaLayer on its folded weight, or None if it is not to be folded.

    The cache holds `fold_cache` routes, each known by its coefficients.
    """
    context, weight, bias = layer.context, layer.weight, layer.bias
    # Unlike a topic's mix, a blend rarely comes twice, and would only push out a route that does.
    recurs = len(context.chosen) == 1 or any(map(context.config.is_tuned, context.route.topics))
    if not context.uniform or not recurs or weight is None:
        return None
    # A folded weight would hide the centre from the optimiser.
    if weight.requires_grad and torch.is_grad_enabled():
        return None
    (blend,) = layer.layout.blends
    route, limit = tuple(blend.coefficients.items()), context.config.fold_cache
    cache = context.caches.folds.take([route], lambda others: len(others) >= limit)[route]

    def fold() -> Tensor:
        stored = weight.detach().T if layer.transposed else weight.detach()
        total, coefficients = stored.float(), blend.in_layer(layer.layer)
        for expert, delta in layer.deltas.items():
            total = total.add(delta.dense(stored), alpha=coefficients[expert])
        return (total.T if layer.transposed else total).to(weight.dtype)

    # The cache watches one delta for changes, and the key watches the others.
    first, *others = layer.deltas.values()
    revisions = [delta.revision for delta in others if delta is not first]
    key = layer.transposed, weight.device, weight.dtype, *revisions
    # Another expert may have been dropped and loaded again, which must not leave a second copy.
    cache.drop(first, lambda old: old[:3] == key[:3] and old != key)
    folded_weight = cache.get(first, key, fold)
    return lambda x: linear(x, folded_weight, bias)
