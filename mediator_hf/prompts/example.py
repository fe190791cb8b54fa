"""Finds the prompt and the response among a row's columns."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import choice

from .columns import (
    ANSWERER_COLUMNS,
    CHAT_COLUMNS,
    CONTEXT_COLUMNS,
    MAIN_COLUMNS,
    MAX_CHARACTERS,
    OTHER_COLUMNS,
    PROMPT_COLUMNS,
    RESPONSE_COLUMNS,
    SPEAKER_COLUMNS,
    SYSTEM_COLUMNS,
    TOOL_COLUMNS,
    first_filled,
    fold,
    folded,
    is_blank,
    json_of,
    listed,
    parsed,
    text_of,
)
from .parts import is_text_part, is_typed_parts, read_parts
from .source import PLACEHOLDER, PromptLayout
from .tool_calls import Turn, tools_of
from .turns import Messages, is_turns, messages_of


@dataclass(frozen=True)
class Example:
    """Either a prompt with an optional response, or a conversation with the tools it may call."""

    prompt: str | None = None
    response: str | None = None
    messages: Messages | None = None
    tools: tuple[dict[str, Any], ...] = ()

    # Its file and line, for errors. This is no field, so that no comparison or cache key sees it.
    place = ""

    def at(self, place: str) -> Self:
        placed = copy.copy(self)
        object.__setattr__(placed, "place", place)
        return placed

    @property
    def content(self) -> list[object]:
        """What a sample is drawn by."""
        return [self.prompt, self.response, self.messages, *self.tools]

    def exchange(self) -> tuple[Messages, Turn | None]:
        """The turns up to the user's last, and the reply to that."""
        turns = self.messages or ()
        end = max(index for index, turn in enumerate(turns) if turn["role"] == "user") + 1
        return turns[:end], next((own for own in turns[end:] if own["role"] == "assistant"), None)

    @property
    def reply(self) -> str:
        """The response as text. A reply that only calls tools is given as JSON."""
        if self.messages is None:
            return self.response or ""
        turn = self.exchange()[1] or {}
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        return turn.get("content") or (json.dumps(calls, ensure_ascii=False) if calls else "")


@dataclass
class Usage:
    """The columns that rows were read from, and the roles that unknown speakers were given."""

    columns: dict[str, None] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)


class _Row:
    """Each column is read once, in one role."""

    def __init__(self, columns: Mapping[str, Any], layout: PromptLayout, usage: Usage) -> None:
        self.cells, self.layout, self.usage = folded(columns), layout, usage
        self.taken = {fold(own) for own in (layout.column, layout.response_column) if own}

    def pick(self, usual: Iterable[str], chosen: str | None = None) -> str | None:
        """The column to read, or None where this row has nothing in it."""
        if chosen is None:
            return first_filled(self.cells, (own for own in usual if own not in self.taken))
        if fold(chosen) not in self.cells:
            raise DataError(f"the column {choice(chosen, self.cells)}")
        return first_filled(self.cells, [fold(chosen)])

    def take(self, column: str) -> Any:
        self.taken.add(column)
        self.usage.columns[column] = None
        return self.cells[column]

    def turns(self, column: str) -> Messages:
        return messages_of(self.take(column), column, self.usage.roles)

    def prompt_column(self) -> str | None:
        if self.layout.column is not None:
            return self.pick((), self.layout.column) or self._alpaca_input(self.layout.column)
        for names in (MAIN_COLUMNS, OTHER_COLUMNS, SPEAKER_COLUMNS, ("input",)):
            if any(name in self.cells for name in names):
                return self.pick([*names, "input"])
        raise DataError(
            f"no prompt among the columns {listed(self.cells)}. Pick one with --column "
            f"(column: in a recipe), or name it one of {', '.join(MAIN_COLUMNS)}, text, input. "
            "A table's first row must name its columns"
        )

    def _alpaca_input(self, chosen: str) -> str | None:
        return self.pick(["input"]) if fold(chosen) == "instruction" else None

    def holds_turns(self, column: str) -> bool:
        value = self.cells[column]
        return column in CHAT_COLUMNS or isinstance(value, list) or is_turns(value)

    def reply(self, prompt_column: str) -> Turn | None:
        usual = RESPONSE_COLUMNS + ANSWERER_COLUMNS * (prompt_column in SPEAKER_COLUMNS)
        if (column := self.pick(usual, self.layout.response_column)) is None:
            return None
        value = self.cells[column]
        # After a plain prompt, text that looks like turns is what the expert is meant to write.
        is_text = isinstance(value, str) and not self.holds_turns(prompt_column)
        if (is_turns(value) and not is_text) or (isinstance(value, Mapping) and "role" in value):
            self.take(column)
            turns = messages_of([value] if isinstance(value, Mapping) else value, column)
            replies = [turn for turn in turns if turn["role"] == "assistant"] or list(turns)
            # A column such as `chosen` repeats the whole conversation before its reply.
            repeats = any(turn["role"] == "user" for turn in turns)
            return replies[-1 if repeats else 0] | {"role": "assistant"} if replies else None
        if is_typed_parts(value):
            return {"role": "assistant", "content": read_parts(self.take(column)).text}
        # Under a usual name, a list or mapping is a set of accepted answers, not a response.
        if self.layout.response_column is None and isinstance(value, list | Mapping):
            return None
        return {"role": "assistant", "content": text_of(self.take(column), column)}

    def history(self) -> Messages:
        """Earlier turns, or LLaMA-Factory's pairs of a question and its answer."""
        for column in ("history", "context"):
            if self.pick([column]):
                value = parsed(self.cells[column])
                is_pairs = isinstance(value, list) and all(_is_pair(own) for own in value)
                if is_turns(value) or (column == "history" and is_pairs):
                    return self.turns(column)
        return ()

    def extra(self, usual: Iterable[str], read: Iterable[str]) -> str | None:
        """A column's text, unless the data set has already put it into what was `read`."""
        if (column := self.pick(usual)) is None:
            return None
        value = self.take(column)
        if isinstance(value, Mapping) and isinstance(value.get("parts"), list):
            value = value["parts"]
        value = [value] if is_text_part(value) else value
        if isinstance(value, list):
            passages = [read_parts([part]).text if is_text_part(part) else part for part in value]
            is_text = all(isinstance(own, str) for own in passages)
            value = "\n\n".join(passages) if is_text else value
        text = text_of(value, column) if isinstance(value, str) else json_of(value, column)
        return None if any(text.strip() in own for own in read) else text

    def context(self, prompt_column: str, read: list[str]) -> list[str]:
        """Alpaca's input always follows its instruction, however short it is."""
        found: list[str] = []
        for name in CONTEXT_COLUMNS:
            if text := self.extra(
                [name], found if prompt_column == "instruction" else read + found
            ):
                found.append(text)
        return found


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(own) is str for own in value)


def _wrapped(text: str, template: str | None) -> str:
    if template is None:
        return text
    if len(text) * template.count(PLACEHOLDER) > 2 * MAX_CHARACTERS:
        raise DataError(f"the template repeats the prompt past {2 * MAX_CHARACTERS:,} characters")
    return template.replace(PLACEHOLDER, text)


def _conversation(row: _Row, column: str, given: Messages, reply: Turn | None) -> Example | None:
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
    """The row's example, or None when it has no prompt."""
    row = _Row(columns, layout, usage or Usage())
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
