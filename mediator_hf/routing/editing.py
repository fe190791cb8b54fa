"""Edits differ by the kind of router, and this is the one place that knows how."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.topic_router import TopicRouter

from .mlp import HELD_OUT_EVERY
from .topics import set_topics

Settings = Mapping[str, Any]
# A report counts, for each expert's held-out prompts, how many went to each expert.
Confusion = Mapping[str, Mapping[str, int]]


class Editor(NamedTuple):
    """An editor holds this module's functions for one kind of router."""

    drop_expert: Callable[[Any, str], None]
    known_prompts: Callable[[Settings, Confusion], dict[str, int]]
    is_extendable: bool = False


def _drop_topic(router: TopicRouter, name: str) -> None:
    set_topics(router, [topic for topic in router.topics if topic.name != name])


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
    "topic": Editor(_drop_topic, _topic_prompts, is_extendable=True),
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
    """Take an expert out of a router, and leave all its other numbers alone."""
    EDITORS[router.kind].drop_expert(router, name)


def is_extendable(settings: Settings | None) -> bool:
    """Return whether a config's `router` can be fitted for one expert without the others."""
    return settings is not None and EDITORS[settings["kind"]].is_extendable


def known_prompts(settings: Settings | None, confusion: Confusion) -> dict[str, int]:
    """Return, by expert, the fewest prompts that a config's `router` can have been fitted on."""
    return EDITORS[settings["kind"]].known_prompts(settings, confusion) if settings else {}
