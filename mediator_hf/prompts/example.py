"""Make an example, which is a prompt and its response or a conversation, of one row."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from mediator_hf.runtime.errors import DataError

from .columns import (
    MAX_CHARACTERS,
    PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    fold,
    is_blank,
    text_of,
)
from .row_reader import RowReader, Usage
from .source import PLACEHOLDER, PromptLayout
from .tool_calls import Turn, tools_of
from .turns import Messages


@dataclass(frozen=True)
class Example:
    """This is a prompt with an optional response, or a conversation with the tools it may call."""

    prompt: str | None = None
    response: str | None = None
    messages: Messages | None = None
    tools: tuple[dict[str, Any], ...] = ()

    # This gives its file and line in errors. It is no field, so no comparison or cache key sees it.
    place = ""

    def at(self, place: str) -> Self:
        """Return a copy that knows the place from which it was read."""
        placed = copy.copy(self)
        object.__setattr__(placed, "place", place)
        return placed

    @property
    def content(self) -> list[object]:
        """Return everything that makes this example differ from another, ready for hashing."""
        return [self.prompt, self.response, self.messages, *self.tools]

    def exchange(self) -> tuple[Messages, Turn | None]:
        """Return the turns up to the user's last, and the reply to that if there is one."""
        turns = self.messages or ()
        end = max(index for index, turn in enumerate(turns) if turn["role"] == "user") + 1
        return turns[:end], next(
            (turn for turn in turns[end:] if turn["role"] == "assistant"), None
        )

    @property
    def reply(self) -> str:
        """Return the response as text. A reply that only calls tools is given as JSON."""
        if self.messages is None:
            return self.response or ""
        turn = self.exchange()[1] or {}
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        return turn.get("content") or (json.dumps(calls, ensure_ascii=False) if calls else "")


def _wrapped(text: str, template: str | None) -> str:
    if template is None:
        return text
    if len(text) * template.count(PLACEHOLDER) > 2 * MAX_CHARACTERS:
        raise DataError(f"the template repeats the prompt past {2 * MAX_CHARACTERS:,} characters")
    return template.replace(PLACEHOLDER, text)


def _conversation(
    row: RowReader, column: str, given: Messages, reply: Turn | None
) -> Example | None:
    """Complete the `given` turns with the row's context, system prompt, reply and tools.

    Return None if the user says nothing.
    """
    turns = list(given)
    asked = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not asked:
        return None
    read, last = [turn["content"] for turn in turns], turns[asked[-1]]
    turns[asked[-1]] = last | {
        "content": "\n\n".join([last["content"], *row.context(column, read)])
    }
    if all(is_blank(turns[index]["content"]) for index in asked):
        return None
    for index in asked:
        turn = turns[index]
        turns[index] = turn | {"content": _wrapped(turn["content"], row.layout.template)}
    instructions = [turn["content"] for turn in turns if turn["role"] == "system"]
    if system := row.extra((*SYSTEM_COLUMNS, "systeminstruction"), instructions):
        if turns[0]["role"] == "system":
            system += "\n\n" + turns.pop(0)["content"]
        turns.insert(0, {"role": "system", "content": system})
    if reply is not None and turns[-1]["role"] in ("user", "tool"):
        turns.append(reply)
    tools = tools_of(row.take(name)) if (name := row.pick(TOOL_COLUMNS)) else ()
    return Example(messages=tuple(turns), tools=tools)


def has_prompt_column(columns: Iterable[object]) -> bool:
    return any(fold(name) in PROMPT_COLUMNS for name in columns)


def to_example(
    columns: Mapping[str, Any], layout: PromptLayout, usage: Usage | None = None
) -> Example | None:
    """Return a row's example, or None if it has no prompt. `usage` is told what was read."""
    row = RowReader(columns, layout, usage or Usage())
    if all(map(is_blank, row.cells.values())) or (column := row.prompt_column()) is None:
        return None
    if row.holds_turns(column):
        turns = row.turns(column)
        return _conversation(row, column, turns, row.reply(column))
    prompt = text_of(row.take(column), column)
    history = row.history()
    if layout.chat:
        turns = (*history, {"role": "user", "content": prompt})
        return _conversation(row, column, turns, row.reply(column))
    prompt = _wrapped("\n\n".join([prompt, *row.context(column, [prompt])]), layout.template)
    earlier = [
        _wrapped(turn["content"], layout.template) if turn["role"] == "user" else turn["content"]
        for turn in history
    ]
    system = row.extra(SYSTEM_COLUMNS, [prompt])
    # As for any expert whose form is plain text, the system prompt stands before the wrapper.
    prompt = "\n\n".join(filter(None, [system, *earlier, prompt]))
    reply = row.reply(column)
    return Example(prompt, reply["content"] if reply else None)
