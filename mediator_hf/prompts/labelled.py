"""Read prompts and conversations that are labelled with the expert that should answer them."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import choice, user_path, validated

from .columns import LABEL_COLUMNS, folded, is_blank
from .encoding import check_rows, encode
from .example import Example, has_prompt_column, to_example
from .route_logs import latest_rows
from .rows import as_columns, placed_rows, source_rows
from .source import PromptLayout, PromptSource
from .turns import Messages

# This is the label of a row that no expert should take.
BASE_LABEL = "base"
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

    def prompt(self, tokenizer: Any, rows: int | None = None) -> Prompt:
        """Return what a router is given for this row. The model's embedding has `rows` rows."""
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


def spelling_key(name: str) -> str:
    """Return a label or a kind without its letter case, spacing and choice of Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _cell(columns: Mapping[str, Any], names: Sequence[str]) -> str | None:
    row = folded(columns)
    return next((str(row[name]).strip() for name in names if not is_blank(row.get(name))), None)


def _labelled(
    place: str,
    columns: Mapping[str, Any],
    labels: Mapping[str, str],
    kinds: dict[str, str],
    chat: bool,
) -> LabelledExample | None:
    """Return a row's example, or None if it has neither a label nor a prompt.

    `labels` and `kinds` map each `spelling_key` to the name to use. A new kind is added.
    """
    label = _cell(columns, LABEL_COLUMNS)
    if label is not None and spelling_key(label) not in labels:
        raise DataError(f"the expert {choice(label, labels.values())}")
    if not has_prompt_column(columns):
        found = one_line(", ".join(map(str, columns)), 200) or "none"
        raise DataError(f"it needs `prompt` or `messages`; its columns are {found}")
    if (example := to_example(columns, PromptLayout(chat=chat))) is None:
        if label is None:
            return None
        raise DataError("it has an expert, but no prompt and no turn of the user's")
    expert = None if label is None else labels[spelling_key(label)]
    if kind := _cell(columns, ["kind"]):
        kind = kinds.setdefault(spelling_key(kind), kind)
    return LabelledExample(place, example.at(place), expert, kind)


def read_labelled(
    source: LabelledSource, names: Sequence[str], chat: bool = False
) -> list[LabelledExample]:
    """Read and check every row of a file or a list.

    A label is one of the experts `names`, or "base", in any letter case. A kind is spelt as in
    its first row. With `chat`, a plain prompt becomes a conversation of one turn. Of a route log
    that is too long, the earliest rows that have no label are left out.
    """
    if isinstance(source, str | os.PathLike):
        origin, rows = os.fspath(source), placed_rows(str(user_path(source)))
    else:
        origin, rows = "the list", source_rows(validated(PromptSource, {"rows": source}))
    labels, examples = {spelling_key(name): name for name in (*names, BASE_LABEL)}, []
    kinds: dict[str, str] = {}
    for count, (place, row) in enumerate(latest_rows(rows, origin, MAX_ROWS), 1):
        if count > MAX_ROWS:
            raise DataError(f"{origin} has more than {MAX_ROWS:,} rows")
        if row in (None, {}):
            continue
        columns = as_columns(place, row)
        try:
            if example := _labelled(place, columns, labels, kinds, chat):
                examples.append(example)
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
    if not examples:
        raise DataError(f"{origin} holds no prompts")
    return examples
