"""The usual names of columns, and what a cell may hold."""

import ast
import json
from collections.abc import Iterable, Mapping
from typing import Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 64
# Python's parser takes hundreds of bytes for each character.
MAX_LITERAL_CHARACTERS = 200_000

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# A conversation goes first: data sets that have one often repeat its opening under "prompt".
MAIN_COLUMNS = (*CHAT_COLUMNS, "prompt", "question", "instruction")
# Beside a main column these mean something else, such as the whole example or its author.
OTHER_COLUMNS = (
    *("text", "prompts", "questions", "inputs", "problem", "instructions"),
    *("contents", "dialogue", "dialog", "chat", "turns"),
)
SPEAKER_COLUMNS = ("user", "human", "customer")
PROMPT_COLUMNS = (*MAIN_COLUMNS, *OTHER_COLUMNS, *SPEAKER_COLUMNS, "input")
RESPONSE_COLUMNS = (
    *("response", "completion", "output", "answer"),
    *("responses", "completions", "outputs", "answers", "reply", "assistant"),
)
# These are responses only beside a column that is named for the other speaker.
ANSWERER_COLUMNS = ("gpt", "bot", "ai", "model", "agent")
CONTEXT_COLUMNS = ("input", "context")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_COLUMNS = ("tools", "functions")


def fold(name: object) -> str:
    return str(name).strip().casefold()


def folded(row: Mapping[str, Any]) -> dict[str, Any]:
    """By lower-case names, and with the arrays of a data frame as lists."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        value = list(value) if isinstance(value, tuple) else value
        if cells.setdefault(fold(name), value) is not value and cells[fold(name)] != value:
            raise DataError(f"two columns are named {fold(name)[:80]!r}, apart from letter case")
    return cells


def listed(names: Iterable[object]) -> str:
    return one_line(", ".join(map(str, names))[:1000], 300)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # pandas marks an empty cell with NaN.
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or (isinstance(value, list) and not value)


def first_filled(row: Mapping[str, Any], names: Iterable[str]) -> str | None:
    return next((name for name in names if name in row and not is_blank(row[name])), None)


def text_of(value: object, column: str) -> str:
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


def json_of(value: object, column: str) -> str:
    """Any value as JSON, within the limits on length and depth."""
    pending, count = [(value, 0)], 0
    while pending:
        own, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise DataError(f"{column!r} is nested more than {MAX_DEPTH} deep")
        if isinstance(own, dict | list | tuple):
            if (count := count + len(own)) > MAX_CHARACTERS // 2:
                raise DataError(f"{column!r} is longer than {MAX_CHARACTERS:,} characters")
            parts = own.values() if isinstance(own, dict) else own
            pending += [(part, depth + 1) for part in parts]
    return text_of(json.dumps(value, ensure_ascii=False, skipkeys=True, default=_plain), column)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parsed(value: Any) -> Any:
    """A table's cell holds a list or a mapping as JSON, or as pandas prints it. Text stays text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        if value.startswith("[{'") and len(value) <= MAX_LITERAL_CHARACTERS:
            return ast.literal_eval(value)
        return json.loads(value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
