"""Read task files, which are prompts files whose rows may also say what counts as right."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mediator_hf.prompts import Example, PromptSource
from mediator_hf.prompts.columns import folded, is_blank, text_of
from mediator_hf.prompts.example import to_example
from mediator_hf.prompts.loading import laid_out
from mediator_hf.prompts.rows import source_rows
from mediator_hf.runtime.errors import DataError


def digest(*content: object) -> str:
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Item:
    """An item is one row. With `completes_prompt`, the program to test starts with the prompt."""

    example: Example
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    tests: str = ""
    completes_prompt: bool = False

    @property
    def content(self) -> list[object]:
        return [self.example.content, self.choices, self.answers, self.tests, self.completes_prompt]

    @property
    def response(self) -> str:
        return self.example.reply


def _texts(row: Mapping[str, Any], column: str) -> tuple[str, ...]:
    """Return a column's list of texts, which a table's cell holds as JSON."""
    values = [] if is_blank(row.get(column)) else row[column] or []
    try:
        values = json.loads(values) if isinstance(values, str) else values
    except (ValueError, RecursionError) as error:
        raise DataError(f"{column!r} must hold a list of texts, written as JSON") from error
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, str | int | float) and str(value) for value in values
    ):
        raise DataError(f"{column!r} must hold a list of texts, none of them empty")
    return tuple(text_of(value, column) for value in values)


def _answers(row: Mapping[str, Any]) -> tuple[str, ...]:
    answer = row.get("answer")
    if isinstance(answer, list | Mapping):
        return _texts(row, "answer")
    return () if is_blank(answer) else (str(answer),)


def _item(columns: Mapping[str, Any], source: PromptSource) -> Item | None:
    example = to_example(columns, source)
    if example is None:
        return None
    row = folded(columns)
    if choices := _texts(row, "choices"):
        item = Item(example, choices)
        if item.response.strip() not in [text.strip() for text in choices]:
            raise DataError("the response must be the text of the right one among 'choices'")
        return item
    if row.get("test") and row.get("entry_point"):
        tests = f"{row['test']}\ncheck({row['entry_point']})"
        return Item(example, tests=tests, completes_prompt=True)
    if asserts := _texts(row, "tests"):
        return Item(example, tests="\n".join([str(row.get("setup") or ""), *asserts]))
    item = Item(example, answers=_answers(row))
    if not item.response and not item.answers:
        raise DataError("nothing to score: a row needs a response, an answer or tests")
    return item


def _items(source: PromptSource, split: str) -> Iterator[Item]:
    for place, row in source_rows(source, split):
        if is_blank(row):
            continue
        columns, layout = laid_out(place, row, source)
        try:
            item = _item(columns, layout)
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
        if item is not None:
            yield replace(item, example=item.example.at(place))


def read_task(
    source: PromptSource, limit: int | None, seed: int, split: str = "test"
) -> dict[str, Item]:
    """Return the distinct rows by their seeded hashes, so that a smaller limit takes a prefix.

    A Hub data set gives its `split`, unless the source names another.
    """
    items = {digest(seed, item.content): item for item in _items(source, split)}
    if not items:
        raise DataError(f"{source.source or 'the list'} has no rows")
    return {key: items[key] for key in sorted(items)[:limit]}
