"""Keep a request's route to the experts that both it and its key allow."""

import reprlib
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from mediator_hf.runtime.errors import RouteError
from mediator_hf.runtime.routers import fallback_name
from mediator_hf.runtime.routes import TOPIC_PREFIX, Route, resolve_route, topic_route
from mediator_hf.runtime.wording import LISTED_NAMES, some

from .api.errors import RequestError

# The router's reasons name its nearest expert, which the caller may not be meant to know of.
LIKELIEST = "it is the likeliest of the experts that are allowed"


class Allowed:
    """The `experts` of a merge that one request may use.

    `of_key` and `of_request` each list some, or are None if they set no limit.
    """

    def __init__(
        self,
        config: Any,
        of_key: Collection[str] | None = None,
        of_request: Collection[str] | None = None,
    ) -> None:
        self.config, self.of_key = config, of_key
        self.experts: list[str] = config.expert_names
        if of_key is not None:
            self.experts = [*filter({*of_key}.__contains__, self.experts)]
        if of_request is not None:
            if others := (wanted := {*of_request}) - {*self.experts}:
                raise self.refusal("experts", min(others))
            self.experts = [name for name in self.experts if name in wanted]
        self.is_limited = len(self.experts) < len(config.experts)

    @cached_property
    def topics(self) -> list[str]:
        """The tuned topics whose mixes use no other expert."""
        return [
            topic
            for topic in self.config.mixes
            if not self.is_limited or self.covers(topic_route(topic, self.config))
        ]

    @property
    def names(self) -> list[str]:
        """The values of `model` and `route` that force an expert or a tuned topic."""
        return [*self.experts, *(TOPIC_PREFIX + topic for topic in self.topics)]

    def covers(self, route: Route) -> bool:
        """Return whether a route of one row takes nothing from any other expert."""
        used = route.coefficients[0].reshape(-1, len(route.names)).any(0).nonzero()[:, 0]
        return {route.leaders[0], *(route.names[at] for at in used.tolist())} <= {*self.experts}

    def refusal(self, param: str, name: str) -> RequestError:
        """Return the error for a field that names what may not be used.

        A limited key gets the same one whether or not the name exists.
        """
        experts = some(self.experts, LISTED_NAMES) or "none"
        message = f"{param}: {reprlib.repr(name)} is not among the experts that are allowed"
        status = 400 if self.of_key is None else 403
        return RequestError(f"{message}: {experts}.", param, "expert_not_allowed", status)

    def forced(self, requested: Any) -> Route:
        """Return the route that a request asks for, or refuse it."""
        if self.is_limited:
            # The errors of resolve_route would list every expert.
            usable = {*self.experts}
            if isinstance(requested, str):
                usable |= {*self.topics}
                usable |= {TOPIC_PREFIX + name for name in usable}
            for name in [requested] if isinstance(requested, str) else requested:
                if name not in usable:
                    raise self.refusal("route", name)
        try:
            route = resolve_route(requested, self.config, 1)
        except RouteError as error:
            raise RequestError(str(error), "route") from error
        if self.is_limited and not self.covers(route):
            raise self.refusal("route", str(requested))
        return route

    def narrowed(self, route: Route) -> Route:
        """Return a router's route of one row, or else that of the likeliest topic that is allowed.

        An expert whose mix or blend needs another expert answers alone.
        """
        if not self.is_limited:
            return route
        assert route.probabilities is not None, "a router always gives them"
        usable = {*self.experts, *self.topics}
        shown = torch.tensor([topic in usable for topic in route.topic_names])
        probabilities = route.probabilities * shown
        topic = route.topics[0]
        if topic not in usable or not self.covers(route):
            topic = route.topic_names[int(probabilities[0].masked_fill(~shown, -1).argmax())]
            other = topic_route(topic, self.config)
            if not self.covers(other):
                other = resolve_route(topic, self.config, 1)
            route = replace(route, coefficients=other.coefficients, lead_experts=other.lead_experts)
        reasons = tuple(
            replace(
                reason,
                leader=topic,
                why=LIKELIEST,
                fell_back=reason.fell_back
                if topic == reason.leader
                else topic == fallback_name(self.config),
            )
            for reason in route.reasons
        )
        return replace(route, probabilities=probabilities, topics=[topic], reasons=reasons)
