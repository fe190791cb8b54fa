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
    # A blend of experts rarely comes twice, so folding it would only push out a route that does.
    if not context.uniform or len(context.chosen) > 1 or weight is None:
        return None
    # A folded weight would hide the centre from the optimiser.
    if weight.requires_grad and torch.is_grad_enabled():
        return None
    ((expert, delta),) = layer.deltas.items()
    (blend,) = layer.layout.blends
    route, limit = (expert, blend.coefficients[expert]), context.config.fold_cache
    cache = context.caches.folds.take([route], lambda others: len(others) >= limit)[route]

    def fold() -> Tensor:
        stored = weight.detach().T if layer.transposed else weight.detach()
        total = stored.float().add(delta.dense(stored), alpha=blend.in_layer(layer.layer)[expert])
        return (total.T if layer.transposed else total).to(weight.dtype)

    folded_weight = cache.get(delta, (layer.transposed, weight.device, weight.dtype), fold)
    return lambda x: linear(x, folded_weight, bias)
