"""Lets generate() run on reformatted prompts, while its caller sees only the prompts it gave."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from .conversations import ConversationReader, PromptForm
from .generation import (
    for_each_sequence,
    padding_mask,
    prompts_in,
    setting,
    unpadded,
    with_settings,
)

# These follow the caller's own tokens one for one.
PER_TOKEN = ("position_ids", "cache_position", "inputs_embeds")


class Reformatted:
    """`given` are the caller's ids, and `ids` and `mask` are what the model reads."""

    def __init__(self, given: Tensor, rows: list[list[int]], padding: int, context: int) -> None:
        width = max(map(len, rows))
        self.given, self.context = given, context
        self.ids = given.new_tensor([[padding] * (width - len(row)) + row for row in rows])
        self.mask = given.new_tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])

    def restored(self, sequences: Tensor) -> Tensor:
        """The caller's prompts, followed by what has been written."""
        written = sequences[:, self.ids.shape[1] :]
        return torch.cat([for_each_sequence(self.given, sequences), written], dim=1)

    def arguments(self, kwargs: dict[str, Any], default: GenerationConfig) -> dict[str, Any]:
        """The caller's arguments, with its callbacks shown its own prompts."""
        replaced = ("inputs", "input_ids", "token_type_ids")
        kwargs = {name: value for name, value in kwargs.items() if name not in replaced}
        for name, kind in (
            ("stopping_criteria", StoppingCriteriaList),
            ("logits_processor", LogitsProcessorList),
        ):
            if kwargs.get(name):
                kwargs[name] = kind(OnGivenPrompts(own, self.restored) for own in kwargs[name])
        if allowed := kwargs.get("prefix_allowed_tokens_fn"):
            kwargs["prefix_allowed_tokens_fn"] = lambda row, ids: allowed(
                row, torch.cat([self.given[row].to(ids), ids[self.ids.shape[1] :]])
            )
        if kwargs.get("streamer") is not None:
            kwargs["streamer"] = GivenPromptsFirst(kwargs["streamer"], self.restored)
        kwargs |= {"input_ids": self.ids, "attention_mask": self.mask}
        return with_settings(kwargs, self._lengths(kwargs, default))

    def _lengths(self, kwargs: dict[str, Any], default: GenerationConfig) -> dict[str, int]:
        """Limits that allow as many new tokens as before, but never newly outrun the context."""
        given, fed, limits = self.given.shape[1], self.ids.shape[1], {}
        for end in ("min", "max"):
            count = setting(f"{end}_new_tokens", kwargs, default)
            length = setting(f"{end}_length", kwargs, default)
            if count and given + count <= self.context < fed + count:
                limits[f"{end}_new_tokens"] = self.context - fed
            elif length and count is None:
                moved = max(0, length + fed - given)
                limits[f"{end}_length"] = (
                    moved if length > self.context else min(moved, self.context)
                )
        return limits


def reformat(
    reader: ConversationReader,
    forms: list[PromptForm | None],
    context: int,
    kwargs: dict[str, Any],
    default: GenerationConfig,
) -> Reformatted | None:
    """A call's prompts in `forms`, one for each row, or None if they all stay as they are."""
    prompts, mask = prompts_in(kwargs), padding_mask(kwargs, default)
    if any(kwargs.get(name) is not None for name in PER_TOKEN):
        return None
    if mask is not None and getattr(mask, "ndim", None) != 2:
        return None
    given = unpadded(prompts, mask)
    rows = [reader.reformatted(ids, form) for ids, form in zip(given, forms, strict=True)]
    rows = [
        old if len(old) < context <= len(new) else new for old, new in zip(given, rows, strict=True)
    ]
    padding = max(default.pad_token_id or 0, 0)
    return None if rows == given else Reformatted(prompts, rows, padding, context)


class OnGivenPrompts:
    """A stopping criterion or logits processor that is shown the caller's prompts."""

    def __init__(self, callback: Any, restored: Callable[[Tensor], Tensor]) -> None:
        self.callback, self.restored = callback, restored
        if hasattr(callback, "eos_token_id"):  # generate() looks for it, to pad finished rows
            self.eos_token_id = callback.eos_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        return self.callback(self.restored(input_ids), scores)


class GivenPromptsFirst:
    """A streamer is sent the prompts, and then each new token."""

    def __init__(self, streamer: Any, restored: Callable[[Tensor], Tensor]) -> None:
        self.streamer, self.restored, self.started = streamer, restored, False

    def put(self, tokens: Tensor) -> None:
        self.streamer.put(tokens if self.started else self.restored(tokens))
        self.started = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.streamer, name)
