"""Routes: how much of each expert a row gets, and how a cache remembers that."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .errors import RouteError


@dataclass(frozen=True)
class Route:
    """`weights` [batch, len(names)] blend the experts. `probabilities` are the router's beliefs
    before top-K and temperature."""

    names: list[str]
    weights: Tensor
    probabilities: Tensor

    @property
    def leaders(self) -> list[str]:
        """The expert with the most weight in each row."""
        return [self.names[index] for index in self.weights.argmax(-1).tolist()]

    def repeated(self, repeats: int) -> "Route":
        """Each row `repeats` times over, as beams and return sequences lay them out."""
        if repeats == 1:
            return self
        tables = (self.weights, self.probabilities)
        return Route(self.names, *(table.repeat_interleave(repeats, dim=0) for table in tables))


RowRequest = str | Mapping[str, float]
RouteRequest = Route | RowRequest | Sequence[RowRequest]


def top_k_blend(logits: Tensor, top_k: int, temperature: float) -> Tensor:
    """softmax(logits / temperature) over the top K, and zero elsewhere."""
    top = logits.double().topk(min(top_k, logits.shape[-1]))
    shares = ((top.values - top.values[..., :1]) / temperature).softmax(-1)
    return torch.zeros_like(logits).scatter(-1, top.indices, shares.to(logits.dtype))


def row_weights(request: RowRequest, names: list[str]) -> list[float]:
    shares = {request: 1.0} if isinstance(request, str) else request
    if not isinstance(shares, Mapping):
        raise RouteError(
            "route must be an expert's name, a mapping of names to weights, a list with one of "
            f"these for each row, or a Route; got {request!r}."
        )
    for name, share in shares.items():
        if name not in names:
            raise RouteError(f"Unknown expert {name!r}. The experts are: {', '.join(names)}.")
        if not isinstance(share, Real) or not 0 <= float(share) < math.inf:
            raise RouteError(f"The weight of {name!r} must be a number from 0 up, not {share!r}.")
    total = sum(map(float, shares.values()))
    if not 0 < total < math.inf:
        raise RouteError("A route needs a weight above 0 for at least one expert.")
    return [float(shares.get(name, 0.0)) / total for name in names]


def resolve_route(request: RouteRequest, names: list[str], batch: int) -> Route:
    """Turn what a caller passed as `route=` into one row of weights that sum to 1 for each row."""
    rows: Sequence[RowRequest]
    # By its fields: a Route may come from another copy of this code, loaded from a repository.
    if hasattr(request, "names") and hasattr(request, "weights"):
        if getattr(request.weights, "shape", ())[1:] != (len(request.names),):
            raise RouteError("A Route's weights must have the shape [batch, len(names)].")
        rows = [dict(zip(request.names, row, strict=True)) for row in request.weights.tolist()]
        rows = rows * batch if len(rows) == 1 else rows
    elif isinstance(request, list | tuple):
        rows = request
    else:
        rows = [request] * batch  # type: ignore[list-item]
    if len(rows) != batch:
        raise RouteError(f"The route has {len(rows)} rows, but the batch has {batch}.")
    weights = torch.tensor([row_weights(row, names) for row in rows], dtype=torch.float32)
    return Route(names, weights, weights)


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


def attach_route(cache: Any, route: Route) -> None:
    if cache is None:
        return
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
