"""What a KV cache remembers: the route under which it was filled, and on which tokens."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from .errors import RouteError
from .routes import Route


class History(NamedTuple):
    """Of the last call: whether its caller chose the route, how many tokens that caller now has,
    and the tokens that the model read in their place, if the prompt was reformatted."""

    forced: bool = False
    length: int | None = None
    reformatted: Tensor | None = None


def history_of(cache: Any) -> History | None:
    """None unless the cache holds something."""
    if cache is None or cache.get_seq_length() == 0:
        return None
    return History(*getattr(cache, "mediator_history", ()))


def is_whole_prompt(prompts: Any, mask: Any, cache: Any, history: History | None) -> bool:
    """Whether these are token ids from the start, and not only those that the cache lacks."""
    if not isinstance(prompts, Tensor) or prompts.ndim != 2 or prompts.is_floating_point():
        return False
    if history is None:
        return True
    if isinstance(mask, Tensor) and mask[:, prompts.shape[1] :].any():
        return False
    return history.reformatted is not None or prompts.shape[1] > cache.get_seq_length()


def holds_start_of(cache: Any, history: History, reformatted: Tensor | None) -> bool:
    """As in transformers, a caller who passes its own tokens vouches that they match the cache."""
    if history.reformatted is None or reformatted is None:
        return history.reformatted is reformatted
    length = int(cache.get_seq_length())
    held, start = history.reformatted[:, :length], reformatted[:, :length]
    return length < reformatted.shape[1] and held.equal(start)


def empty(cache: Any) -> None:
    cache.reset()
    # In some versions of transformers, a dynamic cache keeps its length.
    if length := cache.get_seq_length():
        cache.crop(-length)


class FollowsRows:
    """Mixed into a cache whose rows route differently, so that each route moves with its row."""

    stock_class: type
    # Names, and weights [rows, names]. A single row stands for any number of equal ones.
    mediator_route: tuple[list[str], Tensor]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.stock_class.reorder_cache(self, beam_idx)  # type: ignore[attr-defined]
        self._keep_routes(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.stock_class.batch_select_indices(self, indices)  # type: ignore[attr-defined]
        self._keep_routes(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.stock_class.batch_repeat_interleave(self, repeats)  # type: ignore[attr-defined]
        names, weights = self.mediator_route
        if len(weights) > 1:
            self.mediator_route = names, weights.repeat_interleave(repeats, dim=0)

    def _keep_routes(self, rows: Any) -> None:
        names, weights = self.mediator_route
        if len(weights) > 1:
            self.mediator_route = names, weights[rows.cpu() if isinstance(rows, Tensor) else rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return blank_cache, (self.stock_class,), vars(self)


@functools.cache
def following_class(stock: type) -> type:
    # Bound methods on the instance would form a cycle, and keep the cache's memory alive.
    return type(stock.__name__, (FollowsRows, stock), {"stock_class": stock})


def blank_cache(stock: type) -> Any:
    return object.__new__(following_class(stock))


def attach_route(cache: Any, route: Route, history: History) -> None:
    if cache is None:
        return
    # A plain tuple, so that a pickled cache does not need this module.
    cache.mediator_history = tuple(history)
    weights = route.weights
    if len(weights) == 1 or (weights == weights[0]).all():
        cache.mediator_route = route.names, weights[:1]
        return
    if not hasattr(cache, "stock_class"):
        stock: type = type(cache)
        cache.__class__ = following_class(stock)
    cache.mediator_route = route.names, weights


def attached_route(cache: Any, names: list[str], rows: int) -> Route | None:
    """The route of a cache of `rows` rows, or None if it holds nothing."""
    # The route outlives reset(), so it counts only on a cache that holds something.
    if cache is None or cache.get_seq_length() == 0:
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
