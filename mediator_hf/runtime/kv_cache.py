"""Stamp a KV cache with the route and the tokens that filled it, since it is valid for no other."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .errors import RouteError
from .inputs import are_token_ids
from .routes import TOLERANCE, Route

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
ROW_METHODS = ("reorder_cache", "batch_select_indices", "batch_repeat_interleave")


@dataclass(frozen=True)
class Stamp:
    """A stamp says how a cache was filled. One row of `route` or `tokens` may stand for them all.

    Attributes:
        route: It is None for a cache that another model filled.
        forced: A caller chose the route, so later calls keep it.
        reformatted: The prompts were put into their experts' forms.
        tokens: The model's input ids [rows, tokens], starting with those in the cache, if known.
        returned: The sequences that generate() gave back, with the prompts as the caller gave them.
    """

    route: Route | None = None
    forced: bool = False
    reformatted: bool = False
    tokens: Tensor | None = None
    returned: list[list[int]] | None = None

    def route_of(self, names: list[str], rows: int) -> Route:
        """Return the route for a call of `rows` rows on a model of the experts `names`."""
        if self.route is None or self.route.names != names:
            raise RouteError("This cache was not filled by this Mediator model. Pass route=.")
        if len(self.route) not in (1, rows):
            raise RouteError(
                f"The cache was filled with {len(self.route)} routes, but this call has {rows} "
                "rows. Change its rows with its own methods, or pass route=."
            )
        return self.route.repeated(rows // len(self.route))

    def has_other_route(self, route: Route) -> bool:
        if self.route is None:
            return False
        if self.route.names != route.names or len(self.route) not in (1, len(route)):
            return True
        return self.route_of(route.names, len(route)).distance(route) > TOLERANCE


def cache_in(values: Any) -> Any:
    """Return the cache among arguments or outputs. transformers has several names for it."""
    # An output warns when it is so much as asked for the older name.
    caches = (value for name, value in values.items() if name in CACHE_NAMES)
    return next((cache for cache in caches if cache is not None), None)


def length_of(cache: Any) -> int | None:
    """Return how many tokens the cache has read. One of recurrent states alone does not say."""
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        return None


def read_stamp(cache: Any) -> Stamp | None:
    """Return None if the cache is empty, since a stamp outlives reset()."""
    if cache is None or (length := length_of(cache)) == 0:
        return None
    if length is None and hasattr(cache, "has_previous_state") and not cache.has_previous_state():
        return None
    if (fields := getattr(cache, "mediator_stamp", None)) is None:
        return Stamp(forced=True)
    return Stamp(**fields | {"route": Route(*fields["route"])})


def write_stamp(cache: Any, stamp: Stamp) -> None:
    # A bare list of states cannot carry one.
    if not hasattr(cache, "__dict__") or (route := stamp.route) is None:
        return
    # Equal rows still have gradients of their own.
    keys = {route.key(row) for row in range(len(route))}
    if len(keys) == 1 and not route.coefficients.requires_grad:
        route = route.select([0])
    # Plain values, so that a pickled cache does not need this module.
    plain = route.names, route.coefficients, route.lead_experts
    cache.mediator_stamp = vars(stamp) | {"route": plain}
    rows_differ = len(route) > 1 or (stamp.tokens is not None and len(stamp.tokens) > 1)
    if rows_differ and not hasattr(cache, "stock_class"):
        stock: type = type(cache)
        cache.__class__ = row_tracking_class(stock)


@functools.cache
def row_tracking_class(stock: type) -> type:
    """Return a subclass of a cache's class whose stamp moves with its rows.

    Bound methods on the instance would form a cycle, and keep the cache's memory alive.
    """

    def move_rows(cache: Any, method: str, *args: Any, **kwargs: Any) -> None:
        getattr(stock, method)(cache, *args, **kwargs)
        if (stamp := read_stamp(cache)) is None or (route := stamp.route) is None:
            return
        argument, tokens = torch.as_tensor(*args, *kwargs.values()).cpu(), stamp.tokens
        move: Any = Tensor.repeat_interleave if "repeat" in method else Tensor.__getitem__
        if len(route) > 1:
            route = route.select(move(torch.arange(len(route)), argument).tolist())
        if tokens is not None and len(tokens) > 1:
            tokens = tokens[move(torch.arange(len(tokens)), argument)]
        write_stamp(cache, replace(stamp, route=route, tokens=tokens))

    methods: dict[str, Any] = {n: functools.partialmethod(move_rows, n) for n in ROW_METHODS}
    methods["__reduce__"] = lambda cache: (blank_cache, (stock,), vars(cache))
    return type(stock.__name__, (stock,), methods | {"stock_class": stock})


def blank_cache(stock: type) -> Any:
    return object.__new__(row_tracking_class(stock))


def tokens_so_far(cache: Any, new: Tensor) -> Tensor | None:
    """Return the caller's ids [rows, tokens] in the cache and then the `new` ones, if known."""
    stamp = read_stamp(cache)
    if not are_token_ids(new) or (stamp and stamp.reformatted):
        return None
    if stamp is None:
        return new.to("cpu", copy=True)
    held, length = stamp.tokens, length_of(cache)
    if held is None or len(held) not in (1, len(new)) or held.shape[1] < (length or 0):
        return None
    # A cache may have been cropped.
    return torch.cat([held[:, :length].expand(len(new), -1), new.cpu()], dim=1)


def empty(cache: Any) -> None:
    # In some versions of transformers, reset() only fills a growing layer with zeros.
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, DynamicLayer):
            layer.keys, layer.values, layer.is_initialized = None, None, False
    cache.reset()
