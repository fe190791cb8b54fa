"""Describe a request's route, in the fields of a reply, in its headers and in the route log."""

import json
from itertools import islice
from urllib.parse import quote

from mediator_hf.serving.engines.engine import Generation

from .fields import Json

MOST_PROBABILITIES = 8
# Proxies refuse long headers, and the fallback's blend may hold every expert.
MOST_HEADER_WEIGHTS = 16


def topic_of(generation: Generation) -> str:
    """Return the topic that answers, which is the label that would keep the route as it is."""
    return next(iter(generation.route.topics), generation.expert)


def confidence_of(generation: Generation) -> float | None:
    """Return the router's probability of the topic, or None if the request chose its route."""
    confidences = generation.route.confidences
    return None if confidences is None else round(confidences[0], 4)


def reason_of(generation: Generation) -> Json | None:
    """Return what the router read and believed, or None if the request chose its route."""
    route = generation.route
    if route.probabilities is None:
        return None
    [reason] = route.reasons
    pairs = zip(route.topic_names, route.probabilities[0].tolist(), strict=True)
    likeliest = sorted(pairs, key=lambda pair: -pair[1])[:MOST_PROBABILITIES]
    return {
        "read": reason.read,
        "turn": reason.turn,
        "why": reason.why,
        "fallback": reason.fell_back,
        "probabilities": {topic: round(chance, 4) for topic, chance in likeliest if chance},
    }


def route_fields(generation: Generation, explained: bool) -> Json:
    """Return the fields that name a route, with the router's `reason` if it is `explained`."""
    fields = {
        "expert": generation.expert,
        "route": generation.weights,
        "confidence": confidence_of(generation),
    }
    if generation.tuned_topic is not None:
        fields["topic"] = generation.tuned_topic
    if explained:
        fields["reason"] = reason_of(generation)
    return fields


def log_row(generation: Generation, asked: Json) -> Json:
    """Return a line of the route log for the prompt that was `asked`.

    Its label, `expert`, is left for a person to set. If it held the router's own choice, a refit
    would learn every misroute that nobody had looked at.
    """
    row = {"expert": None, "routed_to": topic_of(generation)}
    reason = reason_of(generation) or {}
    route = {"lead": generation.expert, "route": generation.weights}
    return row | {"confidence": confidence_of(generation)} | reason | route | asked


def route_headers(generation: Generation, fingerprint: str) -> dict[str, str]:
    """Return a route's fields as headers, which are ASCII whatever the experts' names."""
    weights = dict(islice(generation.weights.items(), MOST_HEADER_WEIGHTS))
    headers = {
        "x-mediator-fingerprint": fingerprint,
        "x-mediator-expert": quote(generation.expert),
        "x-mediator-topic": quote(topic_of(generation)),
        "x-mediator-route": json.dumps(weights, separators=(",", ":")),
    }
    if (confidence := confidence_of(generation)) is not None:
        headers["x-mediator-confidence"] = str(confidence)
    return headers
