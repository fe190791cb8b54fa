"""Finds the prompt and the response among a row's columns."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mediator_hf.prompts.source import PLACEHOLDER, PromptLayout
from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import choice

MAX_CHARACTERS = 1_000_000

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# A conversation goes first: data sets that have one often repeat its opening under "prompt".
PROMPT_COLUMNS = (*CHAT_COLUMNS, "prompt", "question", "instruction", "text")
RESPONSE_COLUMNS = ("response", "completion", "output", "answer")
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}

Messages = tuple[dict[str, str], ...]


@dataclass(frozen=True)
class Example:
    """Either a prompt with an optional response, or a conversation."""

    prompt: str | None = None
    response: str | None = None
    messages: Messages | None = None


def _fold(name: object) -> str:
    return str(name).strip().casefold()


def _folded(row: Mapping[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for name, value in row.items():
        if _fold(name) in folded and folded[_fold(name)] != value:
            raise DataError(f"two columns are named {_fold(name)!r}, apart from letter case")
        folded[_fold(name)] = value
    return folded


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas marks an empty cell with NaN.
    return value is None or (isinstance(value, list) and not value) or _is_nan(value)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and value != value


def _text(value: object, column: str) -> str:
    if not isinstance(value, str | int | float):
        raise DataError(f"{column!r} holds a {type(value).__name__}, not text")
    text = str(value).replace("\r\n", "\n")
    if len(text) > MAX_CHARACTERS:
        raise DataError(f"{column!r} is longer than {MAX_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{column!r} holds half of a Unicode surrogate pair") from error
    return text


def _message(turn: object) -> dict[str, str]:
    fields = _folded(turn) if isinstance(turn, Mapping) else {}
    role = fields.get("role") or fields.get("from")
    if not role or not fields.keys() & {"content", "value", "tool_calls"}:
        raise DataError("each turn of a conversation needs role and content, or from and value")
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = "".join(_text(part.get("text") or "", "content") for part in content)
    text = "" if content is None else _text(content, "content")
    return {"role": ROLES.get(_fold(role), _fold(role)), "content": text}


def _messages(turns: object, column: str) -> Messages:
    if isinstance(turns, str):
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{column!r} must hold a list of turns, written as JSON") from error
    if not isinstance(turns, list | tuple):
        raise DataError(f"{column!r} must hold a list of turns")
    return tuple(_message(turn) for turn in turns)


def _pick(row: Mapping[str, Any], chosen: str | None, usual: Iterable[str]) -> str | None:
    """The column to read, or None where this row has nothing in it."""
    if chosen is not None and _fold(chosen) not in row:
        raise DataError(f"the column {choice(chosen, row)}")
    names = usual if chosen is None else [_fold(chosen)]
    return next((name for name in names if not _is_blank(row.get(name))), None)


def _response(row: Mapping[str, Any], chosen: str | None, prompt_column: str) -> str | None:
    column = _pick(row, chosen, [name for name in RESPONSE_COLUMNS if name != prompt_column])
    if column is None:
        return None
    value = row[column]
    if isinstance(value, list) and isinstance(value[0], Mapping):
        return _messages(value, column)[0]["content"]
    # Under a usual name, a list or mapping is a set of accepted answers, not a response.
    if chosen is None and isinstance(value, list | Mapping):
        return None
    return _text(value, column)


def _conversation(turns: Messages, layout: PromptLayout, response: str | None) -> Example | None:
    if not any(turn["role"] == "user" for turn in turns):
        return None
    if layout.template is not None:
        turns = tuple(
            turn | {"content": layout.template.replace(PLACEHOLDER, turn["content"])}
            if turn["role"] == "user"
            else turn
            for turn in turns
        )
    if response is not None and turns[-1]["role"] == "user":
        turns += ({"role": "assistant", "content": response},)
    return Example(messages=turns)


def to_example(columns: Mapping[str, Any], layout: PromptLayout) -> Example | None:
    """The row's example, or None when it has no prompt."""
    row = _folded(columns)
    if all(_is_blank(value) for value in row.values()):
        return None
    if layout.column is None and not row.keys() & PROMPT_COLUMNS:
        raise DataError(
            f"no prompt among the columns {', '.join(map(str, columns))[:300]}. Pick one with "
            f"--column (column: in a recipe), or name it one of {', '.join(PROMPT_COLUMNS)}. "
            "A table's first row must name its columns"
        )
    # "text" beside another prompt column is the whole example, so it never fills in for one.
    present = [name for name in PROMPT_COLUMNS if name in row]
    column = _pick(row, layout.column, [name for name in present if name != "text"] or present)
    if column is None:
        return None
    response = _response(row, layout.response_column, column)
    if column in CHAT_COLUMNS or isinstance(row[column], list):
        return _conversation(_messages(row[column], column), layout, response)
    prompt = _text(row[column], column)
    if column == "instruction" and (extra := _pick(row, None, ("input", "context"))):
        prompt += "\n\n" + _text(row[extra], extra)
    if layout.chat:
        return _conversation(({"role": "user", "content": prompt},), layout, response)
    return Example((layout.template or PLACEHOLDER).replace(PLACEHOLDER, prompt), response)
