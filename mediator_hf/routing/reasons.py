"""Say why a prompt got its route, under any kind of router."""

from typing import Any

from mediator_hf.runtime.routes import Reason, Route


def reason_for(model: Any, route: Route, ids: list[int], tokenizer: Any) -> Reason:
    """Return the reason for a route of one row, or work it out if the router gives none."""
    if route.reasons:
        return route.reasons[0]
    assert route.probabilities is not None
    [leader] = route.topics
    has_prompts = leader in model.router.experts
    why = f"its probability is {float(route.probabilities.max()):.2f}"
    read = tokenizer.decode(model.router.tokens(ids), skip_special_tokens=True).strip()
    return Reason(leader, read, -1, not has_prompts, why if has_prompts else "no expert is close")
