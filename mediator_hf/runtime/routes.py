"""A route says who leads each row of a batch, and how much of each expert's delta the row gets."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .errors import RouteError
from .wording import BASE_NAME, LISTED_NAMES, some

# A router's arithmetic may differ by this much between two calls.
TOLERANCE = 1e-6
# This comes before a topic's name, to ask for its mix in place of the expert of that name.
TOPIC_PREFIX = "topic:"


@dataclass(frozen=True)
class Reason:
    """Why a row went to the topic `leader`. The text `read`, of turn number `turn`, decided."""

    leader: str
    read: str
    turn: int
    fell_back: bool
    why: str


@dataclass(frozen=True)
class Route:
    """Under a route, each weight is the centre's plus the sum of coefficient * delta.

    Attributes:
        names: The experts, in the order of the last axis of the tensors below.
        coefficients: They are shaped [rows, experts], or [rows, layers + 1, experts] if they differ
            by layer. The last of those entries is for the tensors outside the decoder layers. They
            need not sum to 1, and gradients flow back to them.
        lead_experts: For each row, the index of the expert whose prompt form, end tokens, sampling
            settings and vocabulary the answer uses.
        probabilities: The router's beliefs before top-K and temperature, shaped [rows, topics].
        reasons: One for each row, if the router gives any.
        topics: Each row's topic, if a router chose them or the caller asked for topics. An untuned
            topic has the name of its lead expert.
        new_topics: The topics that are no expert's. In `probabilities` they follow the `names`.
        given: The columns that a caller's Route had, before it got one for every expert. Gradients
            reach no others.
    """

    names: list[str]
    coefficients: Tensor
    lead_experts: Sequence[int]
    probabilities: Tensor | None = None
    reasons: tuple[Reason, ...] = ()
    topics: Sequence[str] = ()
    new_topics: Sequence[str] = ()
    given: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.lead_experts)

    @property
    def weights(self) -> Tensor:
        """The coefficients shaped [rows, experts]. Those that differ by layer are averaged."""
        return self.coefficients if self.coefficients.ndim == 2 else self.coefficients.mean(1)

    @property
    def leaders(self) -> list[str]:
        """The name of each row's lead expert."""
        return [self.names[expert] for expert in self.lead_experts]

    @property
    def topic_names(self) -> list[str]:
        """The topics, in the order of the last axis of `probabilities`."""
        return [*self.names, *self.new_topics]

    @property
    def confidences(self) -> list[float] | None:
        """The router's probability of each row's topic, or None if no router chose them."""
        if self.probabilities is None:
            return None
        columns = map(self.topic_names.index, self.topics or self.leaders)
        rows = zip(self.probabilities, columns, strict=True)
        # Rounding can take a sum of probabilities just past 1.
        return [min(float(row[column]), 1.0) for row, column in rows]

    def key(self, row: int) -> Hashable:
        """Return a value that is equal for two rows of one model only if their routes are."""
        return self.lead_experts[row], tuple(self.coefficients[row].flatten().tolist())

    def select(self, rows: Sequence[int]) -> "Route":
        """Return the route of these rows, which may repeat."""
        rows = list(rows)
        coefficients = self.coefficients[rows]
        if self.topics and coefficients.ndim == 3 and (coefficients == coefficients[:, :1]).all():
            # These rows have an axis of layers only because a neighbour's mix needed one.
            coefficients = coefficients[:, 0]
        return Route(
            self.names,
            coefficients,
            [self.lead_experts[row] for row in rows],
            None if self.probabilities is None else self.probabilities[rows],
            tuple(self.reasons[row] for row in rows) if self.reasons else (),
            [self.topics[row] for row in rows] if self.topics else (),
            self.new_topics,
            self.given,
        )

    def repeated(self, repeats: int) -> "Route":
        """Return each row `repeats` times over, as beams and return sequences lay them out."""
        return self.select([row for row in range(len(self)) for _ in range(repeats)])

    @staticmethod
    def joined(routes: Sequence["Route"]) -> "Route":
        """Return the rows of several routes of one model as one route."""
        parts = [route.coefficients for route in routes]
        if layers := max(part.shape[1:-1] for part in parts):
            parts = [p if p.ndim == 3 else p[:, None].expand(-1, *layers, -1) for p in parts]
        lead_experts = [expert for route in routes for expert in route.lead_experts]
        has_topics = all(route.topics for route in routes)
        topics = [topic for route in routes for topic in route.topics] if has_topics else ()
        return Route(routes[0].names, torch.cat(parts), lead_experts, topics=topics)

    def distance(self, other: "Route") -> float:
        """Return the largest gap between their coefficients, or infinity if their leads differ."""
        if list(self.lead_experts) != list(other.lead_experts):
            return math.inf
        ours, theirs = Route.joined([self, other]).coefficients.detach().chunk(2)
        return float((ours - theirs).abs().max())


# An expert's name, a topic's name after TOPIC_PREFIX, or weights by expert.
RowRequest = str | Mapping[str, float]
RouteRequest = Route | RowRequest | Sequence[RowRequest]


def expert_index(name: str, names: list[str]) -> int:
    if name not in names:
        raise RouteError(f"Unknown expert {name!r}. The experts are: {some(names, LISTED_NAMES)}.")
    return names.index(name)


def row_weights(request: RowRequest, names: list[str]) -> list[float]:
    """Return the weight that a request gives each of the experts `names`, scaled to sum to 1."""
    shares = {request: 1.0} if isinstance(request, str) else request
    if not isinstance(shares, Mapping):
        raise RouteError(
            "route must be an expert's name, a mapping of names to weights, a list with one of "
            f"these for each row, or a Route; got {request!r}."
        )
    for name, share in shares.items():
        expert_index(name, names)
        if not isinstance(share, Real) or not 0 <= float(share) < math.inf:
            raise RouteError(f"The weight of {name!r} must be a number from 0 up, not {share!r}.")
    total = sum(map(float, shares.values()))
    if not 0 < total < math.inf:
        raise RouteError("A route needs a weight above 0 for at least one expert.")
    return [float(shares.get(name, 0.0)) / total for name in names]


def stand_ins(weights: Tensor, lead: int, config: Any) -> list[int]:
    """Return the experts that answer in the fallback's place, the largest first. A row has them
    if its `lead` is the fallback, and its `weights` [experts] are a `fallback_blend` of several."""
    if len(config.fallback_blend or ()) < 2 or config.experts[lead].name != config.fallback:
        return []
    names = config.expert_names
    blend = row_weights(config.fallback_blend, names)
    if (weights - weights.new_tensor(blend)).abs().max() >= TOLERANCE:
        return []
    return sorted(map(names.index, config.fallback_blend), key=lambda e: (-blend[e], e))


def vocabulary_experts(route: Route, config: Any) -> list[int]:
    """Return, for each row, the expert that must know a token for the row to predict it."""
    rows = zip(route.weights, route.lead_experts, strict=True)
    return [[*stand_ins(weights, lead, config), lead][0] for weights, lead in rows]


def mix_route(mix: Mapping[str, Any], config: Any) -> Route:
    """Return the route, of one row, whose weights are base + sum of coefficient * (expert - base).

    Deltas are taken from the centre, so the base's delta gets what the coefficients leave of 1. In
    a model that does not store the base, the centre takes its place in that sum.
    """
    names = config.expert_names
    given = (mix["coefficients"].get(name, 0.0) for name in names)
    columns = [torch.tensor(value, dtype=torch.float32, device="cpu") for value in given]
    table = torch.stack(torch.broadcast_tensors(*columns), dim=-1)
    if BASE_NAME in names:
        rest = 1 - table.sum(-1)
        table[..., names.index(BASE_NAME)] = rest * (rest.abs() > TOLERANCE)
    return Route(names, table[None], [names.index(mix["lead"])])


def topic_route(topic: str, config: Any) -> Route:
    """Return the route, of one row, that answers a topic: its mix, or else its expert alone."""
    if topic not in config.topic_names:
        topics = some(config.topic_names, LISTED_NAMES)
        raise RouteError(f"Unknown topic {topic!r}. The topics are: {topics}.")
    blend = config.fallback_blend if topic == config.fallback else None
    if blend and len(blend) == 1:
        # To the router, a sole stand-in's topic and the fallback's are one.
        [topic] = blend
    if config.is_tuned(topic):
        return replace(mix_route(config.mixes[topic], config), topics=[topic])
    return replace(_weighted_route(blend or topic, config), topics=[topic])


def with_mixes(route: Route, config: Any) -> Route:
    """Give each row of a router's route its topic's mix, if that is tuned.

    A mix is never blended with a runner-up, since it was measured alone.
    """
    tuned = {
        topic: topic_route(topic, config) for topic in {*route.topics} if config.is_tuned(topic)
    }
    if not tuned:
        return route
    rows = [tuned.get(topic) or route.select([row]) for row, topic in enumerate(route.topics)]
    mixed = Route.joined(rows)
    return replace(route, coefficients=mixed.coefficients, lead_experts=mixed.lead_experts)


def _weighted_route(request: RowRequest, config: Any) -> Route:
    """Weights are led by the largest, unless they are the blend that stands for the fallback."""
    names = config.expert_names
    weights = torch.tensor(row_weights(request, names), dtype=torch.float32)
    fallback = names.index(config.fallback)
    lead = fallback if stand_ins(weights, fallback, config) else int(weights.argmax())
    return Route(names, weights[None], [lead])


def _requested_row(request: RowRequest, config: Any) -> Route:
    if isinstance(request, str) and (
        request.startswith(TOPIC_PREFIX) or request in config.new_topics
    ):
        return topic_route(request.removeprefix(TOPIC_PREFIX), config)
    return _weighted_route(request, config)


def resolve_route(request: RouteRequest, config: Any, rows: int) -> Route:
    """Turn what a caller passed as `route=` into a route of `rows` rows over all the experts."""
    # A Route is known by its fields, since it may come from a repository's copy of this code.
    if hasattr(request, "lead_experts"):
        route = checked_route(request, config)
        route = route.repeated(rows) if len(route) == 1 else route
        _check_rows(len(route), rows)
        return route
    requests: Any = request if isinstance(request, list | tuple) else [request] * rows
    routes = [_requested_row(row, config) for row in requests]
    _check_rows(len(routes), rows)
    return Route.joined(routes)


def _check_rows(found: int, rows: int) -> None:
    if found != rows:
        raise RouteError(f"The route has {found} rows, but the batch has {rows}.")


def checked_route(route: Any, config: Any) -> Route:
    """Check a caller's Route, and return it with a column for each of the model's experts."""
    names, coefficients = config.expert_names, route.coefficients
    layers, width = getattr(config, "num_hidden_layers", 0) + 1, len(route.names)
    row_shapes = (width,), (layers, width)
    if not isinstance(coefficients, Tensor) or coefficients.shape[1:] not in row_shapes:
        raise RouteError(
            "A Route's coefficients must be a tensor with the shape [rows, len(names)], or "
            f"[rows, {layers}, len(names)] to differ by layer."
        )
    coefficients = coefficients.to("cpu", torch.float32)
    if not coefficients.isfinite().all():
        raise RouteError("A Route's coefficients must be finite.")
    leads = route.lead_experts
    leads = leads.tolist() if hasattr(leads, "tolist") else leads
    if (
        not isinstance(leads, Sequence)
        or len(leads) != len(coefficients)
        or not all(isinstance(lead, int) and 0 <= lead < width for lead in leads)
    ):
        raise RouteError("A Route's lead_experts must hold an index into its names for each row.")
    places = {name: place for place, name in enumerate(names)}
    columns = [places.get(name) or expert_index(name, names) for name in route.names]
    if len(set(columns)) < width:
        raise RouteError("A Route names an expert twice.")
    spread = coefficients.new_zeros(*coefficients.shape[:-1], len(names))
    spread[..., columns] = coefficients
    given = [columns[at] for at in getattr(route, "given", ())] or columns
    return Route(names, spread, [columns[lead] for lead in leads], given=given)
