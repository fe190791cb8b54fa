"""Edits differ by the kind of router, and this is the one place that knows how."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.topic_router import TopicRouter
from mediator_hf.runtime.trained_router import TrainedRouter

from .enrolment import is_large
from .mlp import HELD_OUT_EVERY
from .regression import with_pinned_obeyed
from .stored_router import set_topics

Settings = Mapping[str, Any]
# A report counts, for each expert's held-out prompts, how many went to each expert.
Confusion = Mapping[str, Mapping[str, int]]


class Editor(NamedTuple):
    """An editor holds this module's functions for one kind of router."""

    drop_expert: Callable[[Any, str], None]
    known_prompts: Callable[[Settings, Confusion], dict[str, int]]
    is_extendable: bool = False


def _drop_topic(router: TrainedRouter, name: str) -> None:
    kept = [
        replace(
            topic, rivals={other: share for other, share in topic.rivals.items() if other != name}
        )
        for topic in router.topics
        if topic.name != name
    ]
    set_topics(router, kept if is_large(kept) else with_pinned_obeyed(kept))


def _drop_topic_of_format_2(router: TopicRouter, name: str) -> None:
    kept = [topic for topic in router.topics if topic.name != name]
    router.centres = torch.cat([topic.centroids for topic in kept])
    router.discriminants = torch.stack([topic.discriminant for topic in kept])
    saved = [topic for topic in router.settings["topics"] if topic["name"] != name]
    router.settings = router.settings | {"topics": saved}


def _drop_class(buffers: tuple[str, ...], router: Router, name: str) -> None:
    """Drop an expert's row from each of the `buffers`."""
    kept = [row for row, expert in enumerate(router.experts) if expert != name]
    for buffer in buffers:
        setattr(router, buffer, getattr(router, buffer)[kept])
    router.settings = router.settings | {"experts": [router.experts[row] for row in kept]}


def _topic_prompts(settings: Settings, confusion: Confusion) -> dict[str, int]:
    return {topic["name"]: topic["prompts"] for topic in settings["topics"] if topic["prompts"]}


def _held_out_prompts(every: int, settings: Settings, confusion: Confusion) -> dict[str, int]:
    """Count from the report, for a router that held out the first of `every` prompts."""
    return {name: every * (sum(row.values()) - 1) + 1 for name, row in confusion.items()}


EDITORS = {
    "trained": Editor(_drop_topic, _topic_prompts, is_extendable=True),
    "topic": Editor(_drop_topic_of_format_2, _topic_prompts, is_extendable=True),
    "mlp": Editor(
        partial(_drop_class, ("output_weight", "output_bias")),
        partial(_held_out_prompts, HELD_OUT_EVERY),
    ),
    "gaussian": Editor(
        partial(_drop_class, ("means", "offsets", "tolerances", "radii")),
        partial(_held_out_prompts, 1),
    ),
}


def drop_expert(router: Router, name: str) -> None:
    """Take an expert out of a router, and leave what it learnt of the others alone."""
    EDITORS[router.kind].drop_expert(router, name)


def is_extendable(settings: Settings | None) -> bool:
    """Return whether a config's `router` can be fitted for one expert without the others."""
    return settings is not None and EDITORS[settings["kind"]].is_extendable


def known_prompts(settings: Settings | None, confusion: Confusion) -> dict[str, int]:
    """Return, by expert, the fewest prompts that a config's `router` can have been fitted on."""
    return EDITORS[settings["kind"]].known_prompts(settings, confusion) if settings else {}
