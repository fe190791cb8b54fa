"""Gives each row of a batch its leading expert's own sampling settings."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from .configuration_mediator import SAMPLING_DEFAULTS, MediatorConfig
from .errors import OptionError
from .generation import setting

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


class RowSampling(LogitsProcessor):
    """Applies each row's settings. A greedy row is left with one token to sample."""

    def __init__(self, rows: Sequence[dict[str, Any]], sampling: bool) -> None:
        self.greedy = [sampling and not own["do_sample"] for own in rows]
        self.steps = [
            LogitsProcessorList(
                kind(type(neutral)(own[name]))
                for name, (kind, neutral) in (PENALTIES | WARPERS).items()
                if own.get(name) not in (None, neutral)
            )
            for own in rows
        ]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        parts, count = [], len(self.steps)
        rows = zip(input_ids.chunk(count), scores.chunk(count), strict=True)
        for (ids, own), steps, greedy in zip(rows, self.steps, self.greedy, strict=True):
            own = steps(ids, own)
            if greedy:
                own = torch.full_like(own, -torch.inf).scatter(1, own.argmax(1, keepdim=True), 0.0)
            parts.append(own)
        return torch.cat(parts)


def sampling_arguments(
    config: MediatorConfig, leaders: list[int], kwargs: dict[str, Any], default: GenerationConfig
) -> dict[str, Any]:
    """Arguments for generate() that fill in what the caller left to the model."""
    given = {name: setting(name, kwargs, default) for name in SAMPLING_DEFAULTS}
    # A config that still holds the merge's own value, as a pipeline's copy does, chose nothing.
    left = [
        name
        for name, saved in config.shared_sampling.items()
        if kwargs.get(name) is None and given[name] in (None, saved)
    ]
    if not left:
        return {}
    rows = []
    for leader in leaders:
        own = given | {name: config.expert_sampling[leader].get(name) for name in left}
        own = {name: SAMPLING_DEFAULTS[name] if own[name] is None else own[name] for name in own}
        rows.append({name: own[name] for name in own if own["do_sample"] or name not in WARPERS})
    if all(own == rows[0] for own in rows):
        # generate() warns of a warper's setting beside greedy decoding, unless it is the default.
        return {name: rows[0].get(name, SAMPLING_DEFAULTS[name]) for name in left}
    sampling = any(own["do_sample"] for own in rows)
    beams = (setting("num_beams", kwargs, default) or 1) > 1
    if sampling and beams and not all(own["do_sample"] for own in rows):
        raise OptionError("Some of these rows' experts sample and some do not. Pass do_sample=.")
    neutral = {name: value for name, (_, value) in (PENALTIES | WARPERS).items()}
    if not sampling:
        neutral |= {name: SAMPLING_DEFAULTS[name] for name in WARPERS}
    steps = [*(kwargs.get("logits_processor") or ()), RowSampling(rows, sampling)]
    return neutral | {"do_sample": sampling, "logits_processor": LogitsProcessorList(steps)}
