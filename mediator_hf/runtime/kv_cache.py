"""What a KV cache remembers: the route under which it was filled, and on which tokens."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .errors import RouteError
from .routes import Route


class History(NamedTuple):
    """Whether a caller chose the route, and whether the prompts were reformatted. After generate(),
    also the tokens that it `returned`, and those that the model `read` in their place."""

    forced: bool = False
    reformatted: bool = False
    returned: list[list[int]] | None = None
    read: list[list[int]] | None = None


def length_of(cache: Any) -> int | None:
    """How many tokens it has read, unless it has only recurrent states, which do not say."""
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        return None


def is_empty(cache: Any) -> bool:
    if cache is None or (length := length_of(cache)) == 0:
        return True
    return (
        length is None and hasattr(cache, "has_previous_state") and not cache.has_previous_state()
    )


def history_of(cache: Any) -> History | None:
    """None unless the cache holds something. One from elsewhere is not routed again."""
    if is_empty(cache):
        return None
    return History(*getattr(cache, "mediator_history", History(forced=True)))


def is_whole_prompt(prompts: Any, mask: Any, cache: Any) -> bool:
    """Whether these are token ids from the start, and not only those that the cache lacks."""
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or prompts.is_floating_point():
        return False
    if (history := history_of(cache)) is None:
        return True
    if not isinstance(mask, Tensor) or not mask[:, prompts.shape[1] :].any():
        known = history.reformatted or history.read is not None
        return known or prompts.shape[1] > (length_of(cache) or 0)
    if history.reformatted:
        raise RouteError(
            "This cache holds a prompt that was put into its expert's form. Pass the whole "
            "conversation, not only its new tokens, or load with reformat_prompts=False."
        )
    return False


def cached_tokens(cache: Any, new: Tensor) -> Tensor | None:
    """Return the ids [rows, tokens] in the cache and then the `new` ones, if all are known."""
    if new.ndim != 2 or new.is_floating_point():
        return None
    if is_empty(cache):
        return new.to("cpu", copy=True)
    held, length = getattr(cache, "mediator_tokens", None), length_of(cache)
    if held is None or len(held) not in (1, len(new)) or held.shape[1] < (length or 0):
        return None
    # A cache may have been cropped.
    return torch.cat([held[:, :length].expand(len(new), -1), new.cpu()], dim=1)


def has_other_route(cache: Any, route: Route) -> bool:
    if is_empty(cache):
        return False
    _, weights = getattr(cache, "mediator_route", (None, route.weights))
    if weights.shape not in (route.weights.shape, route.weights[:1].shape):
        return True
    return bool((weights - route.weights).abs().max() > 1e-6)


def is_stale(cache: Any, route: Route, ids: Tensor, reformatted: bool) -> bool:
    """Whether the cache holds anything but the start of these ids, read on this route."""
    if (history := history_of(cache)) is None:
        return False
    if has_other_route(cache, route):
        return True
    if history.read is None:
        # As in transformers, a caller who filled the cache by hand vouches for its tokens.
        return history.reformatted or reformatted
    # generate() has read all but the last token that it wrote.
    length = length_of(cache) or len(history.read[0]) - 1
    held = [row[:length] for row in history.read]
    return length >= ids.shape[1] or held != ids[:, :length].tolist()


def empty(cache: Any) -> None:
    # In some versions of transformers, reset() only fills a growing layer with zeros.
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, DynamicLayer):
            layer.keys, layer.values, layer.is_initialized = None, None, False
    cache.reset()


class FollowsRows:
    """Mixed into a cache whose rows differ, so that each row keeps its route and its tokens."""

    stock_class: type
    # Names, and weights [rows, names]. A single row stands for any number of equal ones.
    mediator_route: tuple[list[str], Tensor]
    mediator_tokens: Tensor | None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.stock_class.reorder_cache(self, beam_idx)  # type: ignore[attr-defined]
        self._move_rows(lambda rows: rows[torch.as_tensor(beam_idx).cpu()])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.stock_class.batch_select_indices(self, indices)  # type: ignore[attr-defined]
        self._move_rows(lambda rows: rows[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.stock_class.batch_repeat_interleave(self, repeats)  # type: ignore[attr-defined]
        self._move_rows(lambda rows: rows.repeat_interleave(repeats, dim=0))

    def _move_rows(self, move: Callable[[Tensor], Tensor]) -> None:
        names, weights = self.mediator_route
        if len(weights) > 1:
            self.mediator_route = names, move(weights)
        if self.mediator_tokens is not None and len(self.mediator_tokens) > 1:
            self.mediator_tokens = move(self.mediator_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return blank_cache, (self.stock_class,), vars(self)


@functools.cache
def following_class(stock: type) -> type:
    # Bound methods on the instance would form a cycle, and keep the cache's memory alive.
    return type(stock.__name__, (FollowsRows, stock), {"stock_class": stock})


def blank_cache(stock: type) -> Any:
    return object.__new__(following_class(stock))


def attach_route(cache: Any, route: Route, history: History, ids: Tensor | None = None) -> None:
    """`ids` [rows, tokens] start with those that the cache holds, if they are known."""
    # A bare list of states cannot carry a route.
    if not hasattr(cache, "__dict__"):
        return
    # A plain tuple, so that a pickled cache does not need this module.
    cache.mediator_history = tuple(history)
    weights = route.weights[:1] if (route.weights == route.weights[0]).all() else route.weights
    cache.mediator_route, cache.mediator_tokens = (route.names, weights), ids
    rows_differ = len(weights) > 1 or (ids is not None and len(ids) > 1)
    if rows_differ and not hasattr(cache, "stock_class"):
        stock: type = type(cache)
        cache.__class__ = following_class(stock)


def attached_route(cache: Any, names: list[str], rows: int) -> Route | None:
    """The route of a cache of `rows` rows, or None if it holds nothing."""
    # The route outlives reset(), so it counts only on a cache that holds something.
    if is_empty(cache):
        return None
    own_names, weights = getattr(cache, "mediator_route", (None, None))
    if weights is None or own_names != names:
        raise RouteError("This cache was not filled by this Mediator model. Pass route=.")
    if len(weights) not in (1, rows):
        raise RouteError(
            f"The cache was filled with {len(weights)} routes, but this call has {rows} rows. "
            "Change its rows with its own methods, or pass route=."
        )
    weights = weights.expand(rows, -1)
    return Route(names, weights, weights)
