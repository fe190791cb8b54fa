"""Check that a model can have the topics that are to be tuned, before any work."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from mediator_hf.merging.preflight import announce
from mediator_hf.options import BASE_NAME, MAX_EXPERTS
from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import choice

from .options import TuneOptions


def check_names(
    options: TuneOptions,
    experts: Sequence[str],
    mixes: Mapping[str, Any],
    fallback: str,
    takes_topics: bool,
) -> None:
    """Refuse tasks that do not suit a model that has these `mixes`, by topic.

    `takes_topics` says whether its router can learn more topics.
    """
    fine_tunes = [name for name in experts if name != BASE_NAME]
    if strangers := [name for name in options.without if name not in fine_tunes]:
        raise OptionError(f"without: {choice(strangers[0], fine_tunes)}")
    if {*fine_tunes} <= {*options.without} and options.tasks.keys() - {*fine_tunes}:
        raise OptionError("without: it leaves no expert to mix")
    for topic in (name for name in options.tasks if name in mixes):
        used = {mixes[topic]["lead"], *mixes[topic]["coefficients"]} - {topic}
        if barred := sorted(used.intersection(options.without)):
            raise OptionError(
                f"without: the mix of {topic} has {barred[0]} in it, and would stay unless another "
                f"beat it. Drop it first, with `mediator remove --expert topic:{topic}`"
            )
    if BASE_NAME in options.tasks and BASE_NAME not in experts:
        raise OptionError(f"this model's fallback is {fallback}, so tune it under that name")
    known = {name.lower(): name for name in (*experts, *mixes)}
    for topic in (name for name in options.tasks if name not in (*experts, *mixes)):
        if (other := known.setdefault(topic.lower(), topic)) != topic:
            raise OptionError(f"the topics '{other}' and '{topic}' differ only in letter case")
        if not takes_topics:
            raise OptionError(
                f"{choice(topic, fine_tunes)}. A new topic needs the default router, which this "
                "model lacks; `mediator refit` with every expert's prompts gives it to an auto or "
                "lossless merge"
            )
        near = difflib.get_close_matches(topic, fine_tunes, n=1, cutoff=0.8)
        hint = f" Did you mean '{near[0]}'?" if near else ""
        announce([f"{topic} is no expert's name, so it will be a new topic.{hint}"])
    if len(known) - len(experts) > MAX_EXPERTS:
        raise OptionError(f"a model can have at most {MAX_EXPERTS} new topics")
