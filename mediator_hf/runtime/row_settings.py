"""Make generate(), which treats all rows alike, follow the request of each row."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from .configuration_mediator import SAMPLING_DEFAULTS
from .errors import OptionError
from .preparation import Arguments, Request

# These map a setting to its processor and to the value that does nothing, in generate()'s order.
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

Processor = Callable[[Tensor, Tensor], Tensor]


def processors(settings: dict[str, Any], kinds: dict[str, Any]) -> LogitsProcessorList:
    """Return those of the `kinds` of processor that the `settings` switch on."""
    return LogitsProcessorList(
        kind(type(neutral)(settings[name]))
        for name, (kind, neutral) in kinds.items()
        if settings.get(name) not in (None, neutral)
    )


def by_row(steps: Sequence[Processor], starts: Sequence[int]) -> Processor:
    """Return a processor that applies steps[i] to prompt i's sequences, from column starts[i]."""

    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        count = len(steps)
        rows = zip(steps, starts, input_ids.chunk(count), scores.chunk(count), strict=True)
        processed = torch.cat([step(ids[:, start:], row) for step, start, ids, row in rows])
        # The tokens that a caller allows outrank a ban on all of them.
        allowed = scores.masked_fill(~scores.isneginf(), 0.0)
        return torch.where(processed.isneginf().all(1, keepdim=True), allowed, processed)

    return process


def best_token_only(input_ids: Tensor, scores: Tensor) -> Tensor:
    return torch.full_like(scores, -torch.inf).scatter(1, scores.argmax(1, keepdim=True), 0.0)


class RowEndTokens:
    """Stops each prompt's sequences at that prompt's end tokens."""

    def __init__(self, end_tokens: list[list[int]]) -> None:
        # generate() pads finished rows only if some criterion has an attribute of this name.
        self.eos_token_id = end_tokens

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        rows = zip(input_ids[:, -1].chunk(len(self.eos_token_id)), self.eos_token_id, strict=True)
        return torch.cat([torch.isin(last, last.new_tensor(ends)) for last, ends in rows])


def whole_batch_settings(requests: list[Request]) -> dict[str, Any]:
    """Return the experts' settings that cannot vary within a batch, such as num_beams."""
    names = {name for request in requests for name in request.settings} - SAMPLING_DEFAULTS.keys()
    for name in sorted(names):
        if any(other.settings.get(name) != requests[0].settings.get(name) for other in requests):
            raise OptionError(
                f"The experts of these rows differ in {name}, which holds for a whole batch. Pass "
                f"{name}=, or generate for each of them apart."
            )
    return {name: requests[0].settings[name] for name in names}


def stopping_settings(requests: list[Request], arguments: Arguments, ids: Tensor) -> dict[str, Any]:
    """Return the arguments that end each row of the prompts `ids` at its own end tokens."""
    row_ends = [request.end_tokens for request in requests]
    shared = [token for token in row_ends[0] if all(token in ends for ends in row_ends)]
    settings: dict[str, Any] = {"eos_token_id": shared or None}
    if all(len(ends) == len(shared) for ends in row_ends):
        return settings
    padding, criteria = arguments["pad_token_id"], arguments["stopping_criteria"] or ()
    settings["pad_token_id"] = row_ends[0][0] if padding is None else padding
    settings["stopping_criteria"] = StoppingCriteriaList([*criteria, RowEndTokens(row_ends)])
    shortest = arguments["min_length"]
    if arguments["min_new_tokens"] is not None:
        shortest = ids.shape[1] + arguments["min_new_tokens"]
    if shortest:
        bans = [transformers.MinLengthLogitsProcessor(shortest, e, ids.device) for e in row_ends]
        steps = [*(arguments["logits_processor"] or ()), by_row(bans, [0] * len(bans))]
        settings["logits_processor"] = LogitsProcessorList(steps)
    return settings


def sampling_settings(
    requests: list[Request], arguments: Arguments, starts: list[int]
) -> dict[str, Any]:
    """Return the arguments that sample each row in its own way. `starts` counts its padding."""
    if not (open_names := requests[0].settings.keys() & SAMPLING_DEFAULTS.keys()):
        return {}
    given = {name: arguments[name] for name in SAMPLING_DEFAULTS}
    # generate() warns of a warper's setting beside greedy decoding, unless it is the default.
    greedy = {name: SAMPLING_DEFAULTS[name] for name in WARPERS}
    rows = []
    for request in requests:
        row = given | {name: request.settings[name] for name in open_names}
        unset = [name for name in row if row[name] is None and name not in arguments.given]
        row |= {name: SAMPLING_DEFAULTS[name] for name in unset}
        rows.append(row if row["do_sample"] else row | greedy)
    if all(row == rows[0] for row in rows):
        return {name: rows[0][name] for name in open_names if rows[0][name] != given[name]}

    # The rows differ, so generate()'s own steps are turned off and ours take their place.
    samples = [bool(row["do_sample"]) for row in rows]
    if any(samples) and not all(samples) and (arguments["num_beams"] or 1) > 1:
        raise OptionError("Some of these rows' experts sample and some do not. Pass do_sample=.")
    settings = {name: neutral for name, (_, neutral) in (PENALTIES | WARPERS).items()}
    steps = [by_row([processors(row, PENALTIES) for row in rows], starts)]
    steps += arguments["logits_processor"] or ()
    if any(samples):
        warpers = [processors(r, WARPERS) if r["do_sample"] else best_token_only for r in rows]
        steps.append(by_row(warpers, starts))
    else:
        settings |= greedy
    return settings | {"do_sample": any(samples), "logits_processor": LogitsProcessorList(steps)}
