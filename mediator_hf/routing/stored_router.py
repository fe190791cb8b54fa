"""Make an empty default router, and store topics in one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mediator_hf.runtime.router_files import later_pages
from mediator_hf.runtime.sentence_encoder import SentenceEncoder
from mediator_hf.runtime.topic_scores import PRODUCTS, Topic
from mediator_hf.runtime.trained_router import ROW_FIELDS, TrainedRouter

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
    router.settings = router.settings | {"topics": [_saved(topic) for topic in topics]}
    numbers = later_pages(router.settings)
    router.pages = nn.ModuleDict({str(number): nn.Module() for number in numbers})
    for page, members in router.paged(topics):
        for name in ROW_FIELDS:
            page.register_buffer(name, torch.cat([getattr(topic, name) for topic in members]))
        codes, steps = codes_and_steps(torch.stack([topic.weights for topic in members]))
        page.register_buffer("weights", codes)
        page.register_buffer("steps", steps[..., 0])
    router.unpacked.pop("scorer", None)


def _saved(topic: Topic) -> dict[str, Any]:
    """Return a topic's entry in the settings, which counts its rows."""
    saved = vars(topic) | {name: len(getattr(topic, name)) for name in ROW_FIELDS}
    del saved["weights"]
    if not topic.rivals:
        del saved["rivals"]
    return saved


def topics_bytes(router: nn.Module) -> int:
    """Return the bytes of the part of a default router that grows with its topics."""
    fields = (*ROW_FIELDS, "weights", "steps")
    buffers = router.named_buffers()
    return sum(b.nbytes for key, b in buffers if key in fields or key.startswith("pages."))
