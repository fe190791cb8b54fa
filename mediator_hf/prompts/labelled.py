"""Read prompts and conversations that are labelled with the expert that should answer them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import choice, user_path, validated

from .columns import folded, is_blank
from .encoding import check_rows, encode
from .example import Example, has_prompt_column, to_example
from .rows import as_columns, placed_rows, source_rows
from .source import PromptLayout, PromptSource
from .turns import Messages

if TYPE_CHECKING:
    from mediator_hf.runtime.conversations import Prompt

# This is the label of a row that no expert should take.
BASE_LABEL = "base"
LABEL_COLUMNS = ("expert", "label")
MAX_ROWS = 100_000

# Labelled rows come from a path, or are given in place.
LabelledSource = str | os.PathLike[str] | Iterable[Any]


@dataclass(frozen=True)
class LabelledExample:
    """This is one row of a labelled file.

    Attributes:
        place: Where the row was read, such as "traffic.csv, line 7".
        example: Its prompt or conversation.
        expert: The name of the expert that should answer, "base" for none, or None if the row has
            no label.
        kind: The name of a group of rows that is scored apart, if it has one.
    """

    place: str
    example: Example
    expert: str | None
    kind: str | None

    @property
    def messages(self) -> Messages | None:
        """The turns that a client would send, which run to the last user's turn or tool's result.

        As for the server, a `developer` turn is a system prompt. A plain prompt has no turns.
        """
        if (turns := self.example.messages) is None:
            return None
        sent = _through_last(turns, "user", "tool")
        return tuple(t | {"role": "system"} if t["role"] == "developer" else t for t in sent)

    def prompt(self, tokenizer: Any, rows: int | None = None) -> "Prompt":
        """Return what a router is given for this row. The model's embedding has `rows` rows."""
        # This imports torch, which reading a file must not wait for.
        from mediator_hf.runtime.conversations import Prompt

        messages = self.messages
        try:
            if messages is None:
                ids = encode(Example(self.example.prompt), tokenizer).prompt
            else:
                ids = _chat_ids(messages, self.example.tools, tokenizer)
            if rows is not None:
                check_rows(ids, tokenizer, rows, "its prompt")
        except DataError as error:
            raise DataError(f"{self.place}: {error}") from error
        return Prompt(ids, messages)


class _Request(Example):
    """All the turns of this conversation are its prompt, even the results that end it."""

    def exchange(self) -> tuple[Messages, None]:
        return self.messages or (), None


def _through_last(turns: Messages, *roles: str) -> Messages:
    """Return the turns up to and including the last that has one of the roles."""
    return turns[: max(index for index, turn in enumerate(turns) if turn["role"] in roles) + 1]


def _chat_ids(messages: Messages, tools: tuple[dict[str, Any], ...], tokenizer: Any) -> list[int]:
    """Return a conversation's ids, without its calls and results if the template refuses those."""
    try:
        return encode(_Request(messages=messages, tools=tools), tokenizer).prompt
    except DataError:
        spoken = tuple(t for t in messages if t["role"] != "tool" and "tool_calls" not in t)
        if spoken == messages:
            raise
        return encode(Example(messages=spoken), tokenizer).prompt


def _cell(columns: Mapping[str, Any], names: Sequence[str]) -> str | None:
    row = folded(columns)
    return next((str(row[name]).strip() for name in names if not is_blank(row.get(name))), None)


def _labelled(
    place: str, columns: Mapping[str, Any], labels: Mapping[str, str], chat: bool
) -> LabelledExample | None:
    """Return a row's example, or None if it has neither a label nor a prompt."""
    label = _cell(columns, LABEL_COLUMNS)
    if label is not None and label.casefold() not in labels:
        raise DataError(f"the expert {choice(label, labels.values())}")
    if not has_prompt_column(columns):
        found = one_line(", ".join(map(str, columns)), 200) or "none"
        raise DataError(f"it needs `prompt` or `messages`; its columns are {found}")
    if (example := to_example(columns, PromptLayout(chat=chat))) is None:
        if label is None:
            return None
        raise DataError("it has an expert, but no prompt and no turn of the user's")
    expert = None if label is None else labels[label.casefold()]
    return LabelledExample(place, example.at(place), expert, _cell(columns, ["kind"]))


def read_labelled(
    source: LabelledSource, names: Sequence[str], chat: bool = False
) -> list[LabelledExample]:
    """Read and check every row of a file or a list.

    A label is one of the experts `names`, or "base", in any letter case. With `chat`, a plain
    prompt becomes a conversation of one turn.
    """
    if isinstance(source, str | os.PathLike):
        origin, rows = os.fspath(source), placed_rows(str(user_path(source)))
    else:
        origin, rows = "the list", source_rows(validated(PromptSource, {"rows": source}))
    labels, examples = {name.casefold(): name for name in (*names, BASE_LABEL)}, []
    for count, (place, row) in enumerate(rows, 1):
        if count > MAX_ROWS:
            raise DataError(f"{origin} has more than {MAX_ROWS:,} rows")
        if row in (None, {}):
            continue
        columns = as_columns(place, row)
        try:
            if example := _labelled(place, columns, labels, chat):
                examples.append(example)
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
    if not examples:
        raise DataError(f"{origin} holds no prompts")
    return examples
