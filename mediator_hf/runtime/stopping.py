"""Stops each row of a batch at its own expert's end tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from .call_inputs import setting
from .routes import Route


def for_each_sequence(table: Tensor, input_ids: Tensor) -> Tensor:
    """Beams and return sequences repeat each prompt's row."""
    return table.to(input_ids.device).repeat_interleave(len(input_ids) // len(table), dim=0)


class RowEndTokens(StoppingCriteria):
    def __init__(self, table: Tensor) -> None:
        # generate() pads finished rows only if some criterion has an attribute of this name.
        self.eos_token_id = table

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        return (input_ids[:, -1:] == for_each_sequence(self.eos_token_id, input_ids)).any(-1)


class RowMinimumLength(LogitsProcessor):
    def __init__(self, table: Tensor, length: int) -> None:
        self.table, self.length = table, length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] >= self.length:
            return scores
        return scores.scatter(1, for_each_sequence(self.table, input_ids), -torch.inf)


def stopping_arguments(
    end_tokens: Sequence[Sequence[int]],
    route: Route,
    prompt_length: int,
    kwargs: dict[str, Any],
    default: GenerationConfig,
) -> dict[str, Any]:
    """Arguments for generate() that end each row where its leading expert would, unless the
    caller chose other end tokens than the model's."""
    wanted = setting("eos_token_id", kwargs, default)
    if wanted is None or not all(end_tokens):
        return {}
    if set(torch.as_tensor(wanted).flatten().tolist()) != set().union(*end_tokens):
        return {}
    row_ends = [list(end_tokens[expert]) for expert in route.weights.argmax(-1).tolist()]
    shared = [token for token in row_ends[0] if all(token in ends for ends in row_ends)]
    arguments: dict[str, Any] = {"eos_token_id": shared or None}
    if all(len(ends) == len(shared) for ends in row_ends):
        return arguments
    widest = max(map(len, row_ends))
    table = torch.tensor([ends + ends[:1] * (widest - len(ends)) for ends in row_ends])
    padding = setting("pad_token_id", kwargs, default)
    arguments["pad_token_id"] = row_ends[0][0] if padding is None else padding
    criteria = [*(kwargs.get("stopping_criteria") or ()), RowEndTokens(table)]
    arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
    shortest = setting("min_length", kwargs, default)
    if (new_tokens := setting("min_new_tokens", kwargs, default)) is not None:
        shortest = prompt_length + new_tokens
    if shortest:
        processors = [*(kwargs.get("logits_processor") or ()), RowMinimumLength(table, shortest)]
        arguments["logits_processor"] = LogitsProcessorList(processors)
    return arguments


def mend_padding(output: Any, arguments: dict[str, Any]) -> Any:
    """Beam search pads with -1 when the rows share no end token."""
    if "pad_token_id" in arguments:
        sequences = output if isinstance(output, Tensor) else output.sequences
        sequences.masked_fill_(sequences == -1, arguments["pad_token_id"])
    return output
