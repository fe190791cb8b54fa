"""Stops each row of a batch at its own expert's end tokens."""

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
    row_ends: list[list[int]], default: GenerationConfig, kwargs: dict[str, Any], prompt_length: int
) -> dict[str, Any]:
    """Arguments for generate() that end row i at row_ends[i]."""

    def setting(name: str) -> Any:
        values = (kwargs.get(name), getattr(kwargs.get("generation_config"), name, None))
        return next((value for value in values if value is not None), getattr(default, name))

    shared = [token for token in row_ends[0] if all(token in ends for ends in row_ends)]
    arguments: dict[str, Any] = {"eos_token_id": shared or None}
    if all(len(ends) == len(shared) for ends in row_ends):
        return arguments
    widest = max(map(len, row_ends))
    table = torch.tensor([ends + ends[:1] * (widest - len(ends)) for ends in row_ends])
    if setting("pad_token_id") is None:
        arguments["pad_token_id"] = row_ends[0][0]
    criteria = [*(kwargs.get("stopping_criteria") or ()), RowEndTokens(table)]
    arguments["stopping_criteria"] = StoppingCriteriaList(criteria)
    new_tokens = setting("min_new_tokens")
    if shortest := setting("min_length") if new_tokens is None else prompt_length + new_tokens:
        processors = [*(kwargs.get("logits_processor") or ()), RowMinimumLength(table, shortest)]
        arguments["logits_processor"] = LogitsProcessorList(processors)
    return arguments
