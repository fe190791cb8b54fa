"""Refuse a new topic that the router could not tell from another, before any tuning."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch

from mediator_hf.merging.editing.refit import teach_new_topics
from mediator_hf.prompts import Example
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.runtime.conversation_routing import directions
from mediator_hf.runtime.errors import DataError
from mediator_hf.runtime.trained_router import TrainedRouter

# The shares that two topics take of each other's prompts add up to 1 if the router only guesses.
MOST_CONFUSION = 0.5


def shares_taken(router: TrainedRouter, name: str) -> dict[str, float]:
    """Return the mean chance that the topic `name` gets on each other topic's stored centroids.

    Those are all that is left of the prompts that the router was fitted on.
    """
    scorer, shares = router.scorer(), {}
    column = [topic.name for topic in scorer.topics].index(name)
    for topic in (t for t in scorer.topics if t.name != name and len(t.centroids)):
        languages = torch.tensor([topic.languages] * len(topic.centroids))
        logits = router.networks.judged(scorer.features(directions(topic.centroids), languages))
        shares[topic.name] = float(logits.softmax(1)[:, column].mean())
    return shares


def check_new_topics(
    original: MergedTensors,
    examples: Mapping[str, list[Example]],
    folder: Path,
    device: torch.device,
    seed: int,
) -> None:
    """Teach a copy of the router the new topics' `examples`, and see whom it confuses them with."""
    if (router := original.router()) is None:
        return
    edit, problems = RepositoryEdit(original), []
    for topic in examples:
        edit.config.mixes[topic] = {"lead": edit.config.fallback, "coefficients": {}}
    fitted = teach_new_topics(edit, router, examples, folder, device, seed)
    for topic in examples:
        counts = Counter(fitted.report.confusion.get(topic))
        confusion = shares_taken(cast(TrainedRouter, fitted.router), topic)
        for name in counts.keys() - {topic}:
            confusion[name] = confusion.get(name, 0) + counts[name] / counts.total()
        rival = max(sorted(confusion), key=confusion.__getitem__, default=None)
        if rival and confusion[rival] >= MOST_CONFUSION:
            problems.append(
                f"task {topic}: the router cannot tell these rows from the prompts of {rival}, so "
                f"many of both would get the wrong answer. Tune them under the name {rival}, or "
                "give rows that ask for something else"
            )
    if problems:
        raise DataError("\n".join(problems))
