"""Reads task files: prompts files whose rows may also say what counts as right."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Any

from mediator_hf.prompts import Example, PromptSource
from mediator_hf.prompts.example import to_example
from mediator_hf.prompts.loading import laid_out
from mediator_hf.prompts.rows import placed_rows
from mediator_hf.runtime.errors import DataError


def digest(*content: object) -> str:
    return hashlib.blake2b(json.dumps(content).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Item:
    """One row. With `completes_prompt`, the program under test starts with the prompt."""

    example: Example
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    tests: str = ""
    completes_prompt: bool = False

    @property
    def response(self) -> str:
        """The text that `encode` makes the response."""
        if self.example.messages is None:
            return self.example.response or ""
        reply = ""
        for turn in reversed(self.example.messages):
            if turn["role"] == "user":
                break
            reply = turn["content"] if turn["role"] == "assistant" else reply
        return reply


def _texts(row: Mapping[str, Any], column: str) -> tuple[str, ...]:
    """A list, which a table's cell holds as JSON."""
    values = row.get(column) or []
    try:
        values = json.loads(values) if isinstance(values, str) else values
    except ValueError as error:
        raise DataError(f"{column!r} must hold a list of texts, written as JSON") from error
    if not isinstance(values, list | tuple) or not all(
        isinstance(value, str | int | float) and str(value) for value in values
    ):
        raise DataError(f"{column!r} must hold a list of texts, none of them empty")
    return tuple(map(str, values))


def _answers(row: Mapping[str, Any]) -> tuple[str, ...]:
    answer = row.get("answer")
    if isinstance(answer, list | Mapping):
        return _texts(row, "answer")
    return (str(answer),) if answer is not None and str(answer).strip() else ()


def _item(columns: Mapping[str, Any], source: PromptSource) -> Item | None:
    example = to_example(columns, source)
    if example is None:
        return None
    row = {str(name).strip().casefold(): value for name, value in columns.items()}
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


def _items(source: PromptSource) -> Iterator[Item]:
    listed = ((f"item {number}", row) for number, row in enumerate(source.rows or [], 1))
    rows = placed_rows(source.source, source.split or "test") if source.source else listed
    for place, row in rows:
        if row is None:
            continue
        columns, layout = laid_out(place, row, source)
        try:
            item = _item(columns, layout)
        except DataError as error:
            raise DataError(f"{place}: {error}") from error
        if item is not None:
            yield item


def read_task(source: PromptSource, limit: int | None, seed: int) -> dict[str, Item]:
    """Distinct rows by their seeded hashes, lowest first: a smaller limit takes a prefix."""
    items = {digest(seed, astuple(item)): item for item in _items(source)}
    if not items:
        raise DataError(f"{source.source or 'the list'} has no rows")
    return {key: items[key] for key in sorted(items)[:limit]}
