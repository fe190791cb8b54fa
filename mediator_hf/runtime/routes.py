"""Routes: how much of each expert a row gets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from .errors import RouteError


@dataclass(frozen=True)
class Reason:
    """Why a row went to its `leader`. `read` is the text that decided, from turn number `turn`."""

    leader: str
    read: str
    turn: int
    fell_back: bool
    why: str


@dataclass(frozen=True)
class Route:
    """`weights` [batch, len(names)] blend the experts. `probabilities` are the router's beliefs
    before top-K and temperature. `reasons` has one entry a row, if the router gives any."""

    names: list[str]
    weights: Tensor
    probabilities: Tensor
    reasons: tuple[Reason, ...] = ()

    @property
    def leaders(self) -> list[str]:
        """The expert with the most weight in each row, or the fallback if a blend stands for it."""
        if self.reasons:
            return [reason.leader for reason in self.reasons]
        return [self.names[index] for index in self.weights.argmax(-1).tolist()]

    def repeated(self, repeats: int) -> "Route":
        """Each row `repeats` times over, as beams and return sequences lay them out."""
        if repeats == 1:
            return self
        weights = self.weights.repeat_interleave(repeats, dim=0)
        return Route(self.names, weights, self.probabilities.repeat_interleave(repeats, dim=0))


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


def speakers(route: Route, fallback: str, blend: Mapping[str, float] | None) -> list[list[int]]:
    """For each row, its leading expert. A `blend` that stands in for the fallback is led by the
    fallback, and its members follow. By weights alone, so that a route passed back acts alike."""
    rows = [[leader] for leader in route.weights.argmax(-1).tolist()]
    if not blend or len(blend) == 1:
        return rows
    weights = torch.tensor(row_weights(blend, route.names), device=route.weights.device)
    together = [route.names.index(name) for name in (fallback, *blend)]
    blended = ((route.weights - weights).abs().amax(-1) < 1e-6).tolist()
    return [together if is_blend else own for own, is_blend in zip(rows, blended, strict=True)]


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
