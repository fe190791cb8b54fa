"""Read prompts and conversations that are labelled with the expert that should answer them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import choice, user_path, validated

from .columns import folded, is_blank
from .example import Example, has_prompt_column, to_example
from .rows import as_columns, placed_rows, source_rows
from .source import PromptLayout, PromptSource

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
