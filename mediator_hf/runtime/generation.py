"""Reads the arguments of a call, and stops each row at its own expert's end tokens."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    StoppingCriteria,
    StoppingCriteriaList,
)

from .errors import RouteError

IGNORED_LABEL = -100
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


def cache_in(values: Any) -> Any:
    """The cache among arguments or outputs. transformers has several names for it."""
    # An output warns when it is so much as asked for the older name.
    caches = (value for name, value in values.items() if name in CACHE_NAMES)
    return next((cache for cache in caches if cache is not None), None)


def named_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to generate(), all by name."""
    if not args:
        return kwargs
    bound = inspect.signature(GenerationMixin.generate).bind(None, *args, **kwargs).arguments
    del bound["self"]
    rest = bound.pop("kwargs", {})
    return bound | rest


def setting(name: str, kwargs: dict[str, Any], default: GenerationConfig) -> Any:
    """The value that generate() will use: its argument, else its config's, else the model's."""
    if name in kwargs:
        return kwargs[name]
    value = getattr(kwargs.get("generation_config"), name, None)
    return getattr(default, name, None) if value is None else value


def prompts_in(kwargs: dict[str, Any]) -> Any:
    given = (kwargs.get(name) for name in ("inputs", "input_ids", "inputs_embeds"))
    return next((value for value in given if value is not None), None)


def sequences_per_prompt(kwargs: dict[str, Any], default: GenerationConfig) -> int:
    return max(setting(own, kwargs, default) or 1 for own in ("num_beams", "num_return_sequences"))


def padding_mask(kwargs: dict[str, Any], default: GenerationConfig) -> Any:
    """The caller's attention mask, else the one that generate() will infer, if any."""
    mask, prompts = kwargs.get("attention_mask"), prompts_in(kwargs)
    padding, ends = (setting(name, kwargs, default) for name in ("pad_token_id", "eos_token_id"))
    if mask is not None or padding is None or prompts is None or prompts.ndim != 2:
        return mask
    return None if token_set(padding) <= token_set(ends) else prompts != padding


def token_set(tokens: Any) -> set[int]:
    return set() if tokens is None else set(torch.as_tensor(tokens).flatten().tolist())


def with_settings(kwargs: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Add to the arguments of generate(), which warns of settings given beside a config."""
    if kwargs.get("generation_config") is None:
        return kwargs | settings
    config = copy.deepcopy(kwargs["generation_config"])
    # None in a config means "the model's default", so that one stays an argument.
    plain = {name: value for name, value in settings.items() if value is not None}
    arguments = config.update(**plain) | dict.fromkeys(settings.keys() - plain.keys())
    others = {name: value for name, value in kwargs.items() if name not in settings}
    return others | arguments | {"generation_config": config}


def check_inputs(inputs: Any) -> None:
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise RouteError("input_ids must be a tensor with the shape [batch, tokens].")
    if inputs.numel() == 0:
        raise RouteError("The prompt is empty. Give at least one token, such as the start token.")


def token_mask(input_ids: Tensor, attention_mask: Any) -> Tensor:
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise RouteError("input_ids must be a tensor of token ids with the shape [batch, tokens].")
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise RouteError("Routing needs a 2-D attention_mask. Pass one, or pass route=.")
    # A static cache's mask runs on past the prompt.
    mask = attention_mask[:, : input_ids.shape[1]]
    if mask.shape != input_ids.shape:
        raise RouteError(
            f"attention_mask has the shape {list(attention_mask.shape)}, but input_ids has "
            f"{list(input_ids.shape)}."
        )
    return mask.bool().to(input_ids.device)


def unpadded(input_ids: Tensor, attention_mask: Any) -> list[list[int]]:
    mask = token_mask(input_ids, attention_mask)
    return [ids[kept].tolist() for ids, kept in zip(input_ids, mask, strict=True)]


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
    speakers: Sequence[Sequence[int]],
    kwargs: dict[str, Any],
    default: GenerationConfig,
) -> dict[str, Any]:
    """Arguments for generate() that end each row where one of its `speakers` would, unless the
    caller chose other end tokens than the model's."""
    wanted = token_set(setting("eos_token_id", kwargs, default))
    if not all(end_tokens) or wanted != set().union(*end_tokens):
        return {}
    row_ends = [list(dict.fromkeys(t for own in row for t in end_tokens[own])) for row in speakers]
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
        prompts = prompts_in(kwargs)
        # Embeddings take no place in the sequence, and a start token takes one.
        taken = 1 if prompts is None else 0 if prompts.ndim == 3 else prompts.shape[1]
        shortest = taken + new_tokens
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
