"""Rounds a route's weights, since each distinct blend is an adapter with its own slot and cache."""

import math
from collections.abc import Mapping, Sequence


def apportion(shares: Sequence[float], steps: int) -> list[int]:
    """Whole numbers that sum to `steps`, by largest remainder. The earlier share wins a tie."""
    # Rounded, since routes come in float32.
    quotas = [round(steps * share / sum(shares), 4) for share in shares]
    counts = [math.floor(quota) for quota in quotas]
    by_remainder = sorted(range(len(shares)), key=lambda n: round(counts[n] - quotas[n], 4))
    for index in by_remainder[: steps - sum(counts)]:
        counts[index] += 1
    return counts


def rounded_route(
    route: Mapping[str, float], fallback_blend: Mapping[str, float] | None, steps: int
) -> dict[str, float]:
    """Multiples of 1 / steps, the largest first. As much of the route as is the fallback's blend
    counts as one part, so that this blend keeps its proportions."""
    total = sum((fallback_blend or {}).values())
    blend = {name: own / total for name, own in (fallback_blend or {}).items() if own}
    hedge = min(route.get(name, 0.0) / own for name, own in blend.items()) if len(blend) > 1 else 0
    rest = [max(0.0, weight - hedge * blend.get(name, 0.0)) for name, weight in route.items()]
    *counts, hedged = apportion([*rest, hedge], steps)
    weights = {
        name: round((count + hedged * blend.get(name, 0.0)) / steps, 8)
        for name, count in zip(route, counts, strict=True)
    }
    return {name: own for name, own in sorted(weights.items(), key=lambda part: -part[1]) if own}
