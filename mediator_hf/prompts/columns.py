"""List the usual names of columns, and check what a cell holds."""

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
LABEL_COLUMNS = ("expert", "label")


def fold(name: object) -> str:
    """Return a name without its letter case and the spaces around it."""
    return str(name).strip().casefold()


def folded(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row under lower-case names, with the arrays of a data frame as lists."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        value = list(value) if isinstance(value, tuple) else value
        if cells.setdefault(fold(name), value) is not value and cells[fold(name)] != value:
            raise DataError(f"two columns are named {fold(name)[:80]!r}, apart from letter case")
    return cells


def listed(names: Iterable[object]) -> str:
    """Join names for an error message, within a length that fits one."""
    return one_line(", ".join(map(str, names))[:1000], 300)


def is_blank(value: object) -> bool:
    """Return whether a cell is empty, in any of the ways in which formats mark that."""
    if isinstance(value, str):
        return not value.strip()
    # pandas marks an empty cell with NaN.
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or (isinstance(value, list) and not value)


def first_filled(row: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Return the first of these columns in which the row has something."""
    return next((name for name in names if name in row and not is_blank(row[name])), None)


def text_of(value: object, column: str) -> str:
    """Return a cell as text. Anything but text or a number is refused, as is too long a text."""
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
    """Return any value as JSON, within the limits on length and depth."""
    pending, count = [(value, 0)], 0
    while pending:
        inner, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise DataError(f"{column!r} is nested more than {MAX_DEPTH} deep")
        if isinstance(inner, dict | list | tuple):
            if (count := count + len(inner)) > MAX_CHARACTERS // 2:
                raise DataError(f"{column!r} is longer than {MAX_CHARACTERS:,} characters")
            parts = inner.values() if isinstance(inner, dict) else inner
            pending += [(part, depth + 1) for part in parts]
    return text_of(json.dumps(value, ensure_ascii=False, skipkeys=True, default=_plain), column)


def plain_copy(value: object, column: str) -> Any:
    """Return a copy of a value that holds only JSON's types, within the same limits."""
    return json.loads(json_of(value, column))


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parsed(value: Any) -> Any:
    """Return the list or mapping that a cell holds as JSON, or as pandas prints it.

    Any other value is returned as it is.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        if value.startswith("[{'") and len(value) <= MAX_LITERAL_CHARACTERS:
            return ast.literal_eval(value)
        return json.loads(value)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
