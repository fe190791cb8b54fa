"""Find the prompt, the response and the other parts of an example among a row's columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import choice

from .columns import (
    ANSWERER_COLUMNS,
    CHAT_COLUMNS,
    CONTEXT_COLUMNS,
    MAIN_COLUMNS,
    OTHER_COLUMNS,
    RESPONSE_COLUMNS,
    SPEAKER_COLUMNS,
    first_filled,
    fold,
    folded,
    json_of,
    listed,
    parsed,
    text_of,
)
from .parts import is_text_part, is_typed_parts, read_parts
from .source import PromptLayout
from .tool_calls import Turn
from .turns import Messages, is_turns, messages_of


@dataclass
class Usage:
    """This records the columns that were read, and the roles that unknown speakers were given."""

    columns: dict[str, None] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)


class RowReader:
    """This hands out a row's cells by their role. Each column is read once, in one role."""

    def __init__(self, columns: Mapping[str, Any], layout: PromptLayout, usage: Usage) -> None:
        self.cells, self.layout, self.usage = folded(columns), layout, usage
        self.taken = {fold(name) for name in (layout.column, layout.response_column) if name}

    def pick(self, usual: Iterable[str], chosen: str | None = None) -> str | None:
        """Return the `chosen` column, or else the first `usual` one that is still free.

        A column in which this row has nothing is never returned.
        """
        if chosen is None:
            return first_filled(self.cells, (name for name in usual if name not in self.taken))
        if fold(chosen) not in self.cells:
            raise DataError(f"the column {choice(chosen, self.cells)}")
        return first_filled(self.cells, [fold(chosen)])

    def take(self, column: str) -> Any:
        """Return a cell, and mark its column as read."""
        self.taken.add(column)
        self.usage.columns[column] = None
        return self.cells[column]

    def turns(self, column: str) -> Messages:
        return messages_of(self.take(column), column, self.usage.roles)

    def prompt_column(self) -> str | None:
        """Return the column of the prompt, or None if this row's is empty."""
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
        """Return the column `input` where it stands in for an empty instruction."""
        return self.pick(["input"]) if fold(chosen) == "instruction" else None

    def holds_turns(self, column: str) -> bool:
        value = self.cells[column]
        return column in CHAT_COLUMNS or isinstance(value, list) or is_turns(value)

    def reply(self, prompt_column: str) -> Turn | None:
        """Return the row's response as an assistant's turn, if it has one."""
        usual: tuple[str, ...] = RESPONSE_COLUMNS
        if prompt_column in SPEAKER_COLUMNS:
            usual += ANSWERER_COLUMNS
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
        """Return earlier turns, which may be LLaMA-Factory's pairs of a question and answer."""
        for column in ("history", "context"):
            if self.pick([column]):
                value = parsed(self.cells[column])
                is_pairs = isinstance(value, list) and all(map(_is_pair, value))
                if is_turns(value) or (column == "history" and is_pairs):
                    return self.turns(column)
        return ()

    def extra(self, usual: Iterable[str], read: Iterable[str]) -> str | None:
        """Return a column's text, unless the data set has put it into what was `read`."""
        if (column := self.pick(usual)) is None:
            return None
        value = self.take(column)
        if isinstance(value, Mapping) and isinstance(value.get("parts"), list):
            value = value["parts"]
        value = [value] if is_text_part(value) else value
        if isinstance(value, list):
            passages = [read_parts([part]).text if is_text_part(part) else part for part in value]
            is_text = all(isinstance(passage, str) for passage in passages)
            value = "\n\n".join(passages) if is_text else value
        text = text_of(value, column) if isinstance(value, str) else json_of(value, column)
        return None if any(text.strip() in passage for passage in read) else text

    def context(self, prompt_column: str, read: list[str]) -> list[str]:
        """Return the texts that follow the prompt, less any that were `read` as part of it."""
        # Alpaca's input always follows its instruction, however short it is.
        earlier = [] if prompt_column == "instruction" else read
        found: list[str] = []
        for name in CONTEXT_COLUMNS:
            if text := self.extra([name], earlier + found):
                found.append(text)
        return found


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(text) is str for text in value)
