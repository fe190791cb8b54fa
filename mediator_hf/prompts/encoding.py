"""Turn an example into the token ids that the model will see."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError

from .example import Example
from .tool_calls import Turn, spellings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Sample:
    """This holds an example's token ids. The response is empty if the example has none."""

    prompt: list[int]
    response: list[int]


class NoChatTemplateError(DataError):
    """The model has no chat template, which is no fault of any one row."""


def _named(example: Example) -> str:
    """Return words by which a user can find this example."""
    text = example.exchange()[0][-1]["content"] if example.messages else example.prompt or ""
    return f"the prompt {text[:60]!r}" + (f" at {example.place}" if example.place else "")


def _render(
    example: Example,
    turns: Sequence[Turn],
    tokenizer: "PreTrainedTokenizerBase",
    template: str | None,
    is_prompt: bool = True,
) -> str:
    """Apply the chat template, in the spelling of tool calls of which it writes the most."""
    saved = tokenizer.chat_template
    if template is None and not saved:
        raise NoChatTemplateError(
            "these prompts are conversations, but the model has no chat template. "
            "Give plain prompts, wrapped with --template if need be"
        )
    options: dict[str, Any] = {"tools": list(example.tools)} if example.tools else {}
    if example.tools and isinstance(saved, dict) and template == saved.get("default"):
        template = saved.get("tool_use", template)
    options |= {"chat_template": template, "add_generation_prompt": is_prompt, "tokenize": False}
    texts, errors = [], []
    for spelt in spellings(turns):
        try:
            texts.append(tokenizer.apply_chat_template(spelt, **options))
        except Exception as error:  # A template is a program, and may fail in any way.
            errors.append(error)
    if not texts:
        cause = one_line(str(errors[0])[:1000], 300)
        raise DataError(f"the chat template refuses {_named(example)}: {cause}") from errors[0]
    names = {call["function"]["name"] for turn in turns for call in turn.get("tool_calls", ())}
    return max(texts, key=lambda text: sum(map(text.count, names)))


def check_rows(
    ids: Iterable[int], tokenizer: "PreTrainedTokenizerBase", rows: int, holder: str
) -> None:
    """Refuse a token that the tokenizer knows, but that lies past the end of the embedding."""
    if (token := next((token for token in ids if token >= rows), None)) is not None:
        raise DataError(
            f"the token {tokenizer.convert_ids_to_tokens(token)!r} (id {token}) in {holder} has "
            f"no embedding row; the model has {rows:,}. Remove it from the text or template, or "
            "resize the model's embedding"
        )


def encode(
    example: Example,
    tokenizer: "PreTrainedTokenizerBase",
    chat_template: str | None = None,
    end_token: int | None = None,
    rows: int | None = None,
) -> Sample:
    """Return the token ids of an example's prompt and response.

    A conversation's prompt runs to its last user turn, and the reply to that is its response.
    `rows` is the length of the model's embedding, within which every token must lie.
    """
    response, is_rendered = example.reply, False
    if example.messages is None:
        prompt = tokenizer.encode(example.prompt, verbose=False)
    else:
        turns, reply = example.exchange()
        # The template writes the opening special tokens itself.
        text = _render(example, turns, tokenizer, chat_template)
        prompt = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if reply is not None and "tool_calls" in reply:
            # Only the template knows how this model writes a call.
            whole = _render(example, [*turns, reply], tokenizer, chat_template, is_prompt=False)
            written = whole[len(commonprefix([text, whole])) :].rstrip()
            response, is_rendered = written or response, bool(written)
    ids = tokenizer.encode(response, add_special_tokens=False, verbose=False) if response else []
    if response and end_token is not None and not (is_rendered and ids[-1:] == [end_token]):
        ids.append(end_token)
    if rows is not None:
        check_rows([*prompt, *ids], tokenizer, rows, _named(example))
    return Sample(prompt, ids)


def check_description(
    name: str, line: str, tokenizer: "PreTrainedTokenizerBase", chat_template: str | None, rows: int
) -> None:
    """Refuse a description that has a token with no row in the embedding.

    If everyday prompts will be written in the expert's `chat_template`, that is checked too.
    """
    ids = tokenizer.encode(line, add_special_tokens=False)
    check_rows(ids, tokenizer, rows, f"the description of {name}")
    if chat_template:
        try:
            chat = Example(messages=({"role": "user", "content": line},))
            ids = encode(chat, tokenizer, chat_template).prompt
        except DataError:
            return  # That is for whoever needs the template to report.
        check_rows(ids, tokenizer, rows, f"the chat template of {name}")


def encode_all(
    name: str,
    examples: Sequence[Example],
    tokenizer: "PreTrainedTokenizerBase",
    chat_template: str | None,
    end_token: int | None = None,
    rows: int | None = None,
) -> list[Sample]:
    """Encode an expert's examples. One error names the first few that cannot be encoded."""
    samples, problems = [], []
    for example in examples:
        try:
            samples.append(encode(example, tokenizer, chat_template, end_token, rows))
        except NoChatTemplateError as error:
            raise DataError(f"prompts for {name}: {error}") from error
        except DataError as error:
            problems.append((len(example.place), example.place, f"prompts for {name}: {error}"))
    if problems:
        # The examples are shuffled, and this puts line 9 before line 10.
        lines = [line for *_, line in sorted(problems)[:MAX_PROBLEMS_SHOWN]]
        more = len(problems) - len(lines)
        raise DataError("\n".join([*lines, f"and {more:,} more"] if more else lines))
    return samples
