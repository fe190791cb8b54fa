"""Round the router's blends, since each distinct one is an adapter with a slot and a cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from mediator_hf.runtime.routes import Route


def normalised(weights: Mapping[str, float]) -> dict[str, float]:
    """Scale weights to sum to 1, and drop those that are 0."""
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items() if weight}


def apportion(shares: Sequence[float], steps: int) -> list[int]:
    """Return whole numbers that sum to `steps`, by largest remainder. The earlier wins a tie."""
    # Rounded, since routes come in float32.
    quotas = [round(steps * share / sum(shares), 4) for share in shares]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(shares)), key=lambda n: round(counts[n] - quotas[n], 4))
    for index in by_remainder[: steps - sum(counts)]:
        counts[index] += 1
    return counts


def rounded_weights(
    weights: Mapping[str, float], fallback_blend: Mapping[str, float] | None, steps: int
) -> dict[str, float]:
    """Round `weights` that sum to 1 to multiples of 1 / steps. The earlier name wins a tie.

    As much of them as is the fallback's blend counts as one part, which keeps its proportions.
    """
    blend, fallback_share = normalised(fallback_blend or {}), 0.0
    if len(blend) > 1:
        fallback_share = min(weights.get(name, 0.0) / share for name, share in blend.items())
    rest = [max(0.0, weights[name] - fallback_share * blend.get(name, 0.0)) for name in weights]
    *counts, fallback_count = apportion([*rest, fallback_share], steps)
    rounded = {
        name: round((count + fallback_count * blend.get(name, 0.0)) / steps, 8)
        for name, count in zip(weights, counts, strict=True)
    }
    return {name: weight for name, weight in rounded.items() if weight}


def rounded_route(route: Route, fallback_blend: Mapping[str, float] | None, steps: int) -> Route:
    """Round a route of one row, and keep its lead expert.

    Only shares of a whole are rounded. Coefficients that are negative, differ by layer or have
    another sum come from no softmax, so there are few of them, and they are left as they are.
    """
    row = route.coefficients[0]
    if row.ndim > 1 or row.min() < 0 or abs(row.sum() - 1) > 1e-4:
        return route
    # With the largest first, a tie never takes a step from it.
    ordered = sorted(zip(route.names, row.tolist(), strict=True), key=lambda pair: -pair[1])
    rounded = rounded_weights(dict(ordered), fallback_blend, steps)
    coefficients = torch.tensor([[rounded.get(name, 0.0) for name in route.names]], dtype=row.dtype)
    return replace(route, coefficients=coefficients)
