"""Gives each row of a batch its leading expert's own sampling settings."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from .configuration_mediator import SAMPLING_DEFAULTS, MediatorConfig
from .errors import OptionError
from .generation import for_each_sequence, padding_mask, setting

# In the order in which generate() applies them, each with the value at which it does nothing.
PENALTIES = {
    "repetition_penalty": (transformers.RepetitionPenaltyLogitsProcessor, 1.0),
    "no_repeat_ngram_size": (transformers.NoRepeatNGramLogitsProcessor, 0),
}
WARPERS = {
    "temperature": (transformers.TemperatureLogitsWarper, 1.0),
    "top_k": (transformers.TopKLogitsWarper, 0),
    "top_p": (transformers.TopPLogitsWarper, 1.0),
    "min_p": (transformers.MinPLogitsWarper, 0.0),
}


def processors(settings: dict[str, Any], kinds: dict[str, Any]) -> LogitsProcessorList:
    """Those of the `kinds` that these settings switch on."""
    return LogitsProcessorList(
        kind(type(neutral)(settings[name]))
        for name, (kind, neutral) in kinds.items()
        if settings.get(name) not in (None, neutral)
    )


class RowSteps(LogitsProcessor):
    """Applies each row's own settings of some `kinds`, to its tokens after `starts` of padding."""

    def __init__(
        self, rows: Sequence[dict[str, Any]], kinds: dict[str, Any], starts: Tensor
    ) -> None:
        self.starts = starts
        self.steps = [processors(own, kinds) for own in rows]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        count = len(self.steps)
        rows = zip(
            self.steps, self.starts, input_ids.chunk(count), scores.chunk(count), strict=True
        )
        left = torch.cat([steps(ids[:, start:], own) for steps, start, ids, own in rows])
        # The tokens that a caller allows outrank a ban on all of them.
        allowed = scores.masked_fill(~scores.isneginf(), 0.0)
        return torch.where(left.isneginf().all(1, keepdim=True), allowed, left)


class GreedyRows(LogitsProcessor):
    """Leaves these rows just one token to sample."""

    def __init__(self, greedy: Tensor) -> None:
        self.greedy = greedy

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        best = torch.full_like(scores, -torch.inf).scatter(1, scores.argmax(1, keepdim=True), 0.0)
        return torch.where(for_each_sequence(self.greedy, scores)[:, None], best, scores)


def is_chosen(name: str, saved: Any, kwargs: dict[str, Any], default: GenerationConfig) -> bool:
    """Whether the caller chose a setting, for which the repository has the value `saved`."""
    config = kwargs.get("generation_config")
    if name in kwargs or name in getattr(config, "chosen_settings", ()):
        return True
    # Only a config that was read from a file, or copied from the model's, has a version.
    if getattr(config, name, None) is not None and not getattr(
        config, "transformers_version", None
    ):
        return True
    return setting(name, kwargs, default) not in (None, saved)


def whole_batch_arguments(
    config: MediatorConfig, leaders: list[int], kwargs: dict[str, Any], default: GenerationConfig
) -> dict[str, Any]:
    """The leaders' rarer settings, such as num_beams, which generate() applies to every row."""
    rows = [config.expert_sampling[leader] for leader in leaders]
    names = sorted({name for own in rows for name in own} - SAMPLING_DEFAULTS.keys())
    neutral = GenerationConfig._get_default_generation_params() if names else {}
    left = [name for name in names if not is_chosen(name, neutral.get(name), kwargs, default)]
    for name in left:
        if any(own.get(name) != rows[0].get(name) for own in rows):
            raise OptionError(
                f"The experts of these rows differ in {name}, which holds for a whole batch. Pass "
                f"{name}=, or generate for each of them apart."
            )
    return {name: rows[0][name] for name in left}


def sampling_arguments(
    config: MediatorConfig, leaders: list[int], kwargs: dict[str, Any], default: GenerationConfig
) -> dict[str, Any]:
    """Arguments for generate() that fill in what the caller left to the model."""
    shared = config.shared_sampling
    left = [name for name in shared if not is_chosen(name, shared[name], kwargs, default)]
    if not left:
        return {}
    given = {name: setting(name, kwargs, default) for name in SAMPLING_DEFAULTS}
    rows = []
    for leader in leaders:
        own = given | {name: config.expert_sampling[leader].get(name) for name in left}
        own |= {n: SAMPLING_DEFAULTS[n] for n in own if own[n] is None and n not in kwargs}
        # generate() warns of a warper's setting beside greedy decoding, unless it is the default.
        rows.append(own if own["do_sample"] else own | {n: SAMPLING_DEFAULTS[n] for n in WARPERS})
    if all(own == rows[0] for own in rows):
        return {name: rows[0][name] for name in left if rows[0][name] != given[name]}
    return mixed_arguments(rows, kwargs, default)


def mixed_arguments(
    rows: list[dict[str, Any]], kwargs: dict[str, Any], default: GenerationConfig
) -> dict[str, Any]:
    """Turns off generate()'s own steps, which treat all rows alike, and puts others in place."""
    greedy = torch.tensor([not own["do_sample"] for own in rows])
    mask = padding_mask(kwargs, default)
    has_padding = getattr(mask, "ndim", 0) == 2 and kwargs.get("inputs_embeds") is None
    starts = (
        mask.long().argmax(1).cpu() if has_padding else torch.zeros(len(rows), dtype=torch.long)
    )
    steps = [RowSteps(rows, PENALTIES, starts), *(kwargs.get("logits_processor") or ())]
    off = {name: neutral for name, (_, neutral) in PENALTIES.items()}
    if greedy.all():
        off |= {name: SAMPLING_DEFAULTS[name] for name in WARPERS}
    elif (setting("num_beams", kwargs, default) or 1) > 1 and greedy.any():
        raise OptionError("Some of these rows' experts sample and some do not. Pass do_sample=.")
    else:
        off |= {name: neutral for name, (_, neutral) in WARPERS.items()}
        steps += [GreedyRows(greedy), RowSteps(rows, WARPERS, starts)]
    return off | {"do_sample": not greedy.all(), "logits_processor": LogitsProcessorList(steps)}
