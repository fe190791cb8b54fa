"""Finds the prompts and the cache among a call's arguments."""

from typing import Any

import torch
from torch import Tensor

from .errors import RouteError
from .routes import Route

IGNORED_LABEL = -100


def cache_in(values: Any) -> Any:
    """The cache among arguments or outputs. transformers has two names for it."""
    caches = (values.get(name) for name in ("cache", "past_key_values") if name in values)
    return next((cache for cache in caches if cache is not None), None)


def stamp(cache: Any, route: Route) -> None:
    """Leave the route on a cache, for whoever continues from it."""
    if cache is not None:
        cache.mediator_route = route


def token_mask(input_ids: Tensor, attention_mask: Any) -> Tensor:
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise RouteError("input_ids must be a tensor of token ids with the shape [batch, tokens].")
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise RouteError("Routing needs a 2-D attention_mask. Pass one, or pass route=.")
    return attention_mask[:, : input_ids.shape[1]].bool().to(input_ids.device)


def unpadded(input_ids: Tensor, attention_mask: Any) -> list[list[int]]:
    mask = token_mask(input_ids, attention_mask)
    return [ids[kept].tolist() for ids, kept in zip(input_ids, mask, strict=True)]


def prompt_mask(input_ids: Tensor, attention_mask: Any, labels: Tensor) -> Tensor:
    """The tokens before the first scored one; the whole row where there are none."""
    mask = token_mask(input_ids, attention_mask)
    scored = (labels.to(mask.device) != IGNORED_LABEL) & mask
    prompt = mask & (scored.cumsum(1) == 0)
    return torch.where(prompt.any(1, keepdim=True), prompt, mask)
