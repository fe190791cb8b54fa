"""Turns an example into the token ids that the model will see."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mediator_hf.prompts.example import Example, Messages
from mediator_hf.runtime.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    response: list[int]


def _render(turns: Messages, tokenizer: "PreTrainedTokenizerBase", template: str | None) -> str:
    from jinja2 import TemplateError

    if template is None and not tokenizer.chat_template:
        raise DataError(
            "these prompts are conversations, but the model has no chat template. "
            "Give plain prompts, wrapped with --template if need be"
        )
    try:
        return tokenizer.apply_chat_template(
            list(turns), chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except (TemplateError, TypeError) as error:
        opening = turns[-1]["content"][:60]
        raise DataError(f"the chat template refuses the prompt {opening!r}: {error}") from error


def encode(
    example: Example,
    tokenizer: "PreTrainedTokenizerBase",
    chat_template: str | None = None,
    end_token: int | None = None,
) -> Sample:
    """A conversation's prompt runs to its last user turn, and the reply to that is its response."""
    if example.messages is None:
        prompt, response = tokenizer.encode(example.prompt), example.response
    else:
        turns = example.messages
        end = max(index for index, turn in enumerate(turns) if turn["role"] == "user") + 1
        # The template writes the opening special tokens itself.
        text = _render(turns[:end], tokenizer, chat_template)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        replies = (turn["content"] for turn in turns[end:] if turn["role"] == "assistant")
        response = next(replies, None)
    if not response:
        return Sample(prompt, [])
    ending = [] if end_token is None else [end_token]
    return Sample(prompt, tokenizer.encode(response, add_special_tokens=False) + ending)
