"""Make an empty default router, and store topics in one."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from mediator_hf.runtime.sentence_encoder import SentenceEncoder
from mediator_hf.runtime.topic_scores import PRODUCTS, Topic
from mediator_hf.runtime.trained_router import TrainedRouter

from .background import background_bytes
from .networks import FAMILIES, FINDERS, family_of, finder_within, networks_bytes, packed_networks
from .regression import MOST_CENTROIDS, codes_and_steps


def statistics_bytes(dimensions: int, topics: int, room_bytes: float) -> int:
    """Return the most that a router takes without its encoder, for embeddings of this size.

    It shares `room_bytes` with the deltas.
    """
    if not topics:
        return 0
    for_each = dimensions * (MOST_CENTROIDS + 1 + 2 * (1 + PRODUCTS)) + 8
    shared = background_bytes(dimensions) + networks_bytes(finder_within(room_bytes))
    return shared + topics * for_each


def blank_router(
    reader: dict[str, Any], encoder: SentenceEncoder | None, room_bytes: float
) -> TrainedRouter:
    """Return a router with its networks, but with no topics or background.

    It reads with the `encoder`, or else with the centre, as the settings in `reader` say.
    """
    finder, family = finder_within(room_bytes), family_of(encoder.settings if encoder else None)
    settings = {
        "kind": TrainedRouter.kind,
        "topics": [],
        "anchors": 0,
        "follow_ups": 0,
        "components": 0,
        "boilerplate": [],
        "encoder": None,
        "finder": FINDERS[finder],
        "second_state": FAMILIES[family].second_state,
        "whitening": FAMILIES[family].whitening,
    }
    router = TrainedRouter(settings | reader, reader["width"])
    router.network_codes, router.network_steps = packed_networks(finder, family)
    if encoder is not None:
        router.encoder, router.settings["encoder"] = encoder, encoder.settings
    return router


def set_topics(router: TrainedRouter, topics: Sequence[Topic]) -> None:
    """Store the topics in the router's buffers and settings, in place of those that it had."""
    saved = [asdict(topic) for topic in topics]
    weights = torch.stack([topic.pop("weights") for topic in saved])
    router.weights, steps = codes_and_steps(weights)
    router.steps = steps[..., 0]
    for name in ("centroids", "pinned"):
        setattr(router, name, torch.cat([topic[name] for topic in saved]))
        saved = [topic | {name: len(topic[name])} for topic in saved]
    router.settings = router.settings | {"topics": saved}
    router.unpacked.pop("scorer", None)
