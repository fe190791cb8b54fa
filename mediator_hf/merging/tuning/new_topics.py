"""Teach the router new topics, and refuse one that it cannot tell from another topic."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import torch

from mediator_hf.merging.editing.refit import teach_new_topics
from mediator_hf.options import BASE_NAME
from mediator_hf.prompts import Example
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.storage.staging import ResumableError
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.corrections import centroid_beliefs
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.runtime.errors import DataError, OptionError
from mediator_hf.runtime.trained_router import TrainedRouter

# The shares that two topics take of each other's prompts add up to 1 if the router only guesses.
MOST_CONFUSION = 0.5


class Taught(NamedTuple):
    """An `edit` that has a blank mix for each new topic, and the router that knows them."""

    edit: RepositoryEdit
    fitted: FittedRouter


def with_new_topics(
    original: MergedTensors,
    examples: Mapping[str, list[Example]],
    folder: Path,
    device: torch.device,
    seed: int,
) -> Taught:
    """Teach a copy of the router each new topic's `examples`. Nothing is written yet."""
    edit, router = RepositoryEdit(original), original.router()
    assert router is not None, "check_names has refused a model without one"
    for topic in examples:
        edit.config.mixes[topic] = {"lead": edit.config.fallback, "coefficients": {}}
    try:
        fitted = teach_new_topics(edit, router, examples, folder, device, seed)
    except (DataError, OptionError) as error:
        # Mending one topic's rows must not cost the work on the others, or on a merge.
        raise ResumableError(str(error)) from None
    if (encoder := cast(TrainedRouter, fitted.router).encoder) is not None:
        # Its unpacked weights would otherwise wait in memory through the whole tuning.
        encoder.stock_models.clear()
    return Taught(edit, fitted)


def _shares_taken(router: TrainedRouter, topics: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return, for each of the `topics`, its mean chance on each topic's stored centroids."""
    scorer = router.scorer()
    names = [topic.name for topic in scorer.topics]
    means = {
        name: beliefs.exp().mean(0) for name, beliefs in centroid_beliefs(scorer, router.networks)
    }
    columns = {topic: names.index(topic) for topic in topics}
    return {
        topic: {name: float(mean[column]) for name, mean in means.items()}
        for topic, column in columns.items()
    }


def check_new_topics(fitted: FittedRouter, topics: Sequence[str]) -> None:
    """Refuse each of the new `topics` that the router confuses with another."""
    report, problems = fitted.report, []
    fallback = report.fallback or BASE_NAME
    for topic, shares in _shares_taken(cast(TrainedRouter, fitted.router), topics).items():
        counts = Counter(report.confusion.get(topic))
        # The report counts the prompts for no expert under the name of whoever answers them.
        shares[fallback] = max(shares.pop(BASE_NAME, 0.0), shares.get(fallback, 0.0))
        confusion = {
            name: shares.get(name, 0.0) + counts[name] / (counts.total() or 1)
            for name in sorted({*shares, *counts} - {topic})
        }
        rival = max(confusion, key=confusion.__getitem__, default=None)
        if rival and confusion[rival] >= MOST_CONFUSION:
            problems.append(
                f"task {topic}: the router cannot tell these rows from the prompts of {rival}, so "
                f"many of both would get the wrong answer. Tune them under the name {rival}, or "
                "give rows that ask for something else"
            )
    if problems:
        raise ResumableError("\n".join(problems))
