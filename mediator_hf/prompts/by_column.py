"""Find the rows in one object that holds a whole data set."""

from collections.abc import Iterator, Mapping
from typing import Any

from mediator_hf.runtime.errors import DataError

from .columns import CHAT_COLUMNS, PROMPT_COLUMNS, fold, listed, parsed
from .turns import is_turns


def _is_indexed(value: object) -> bool:
    """Return whether a value maps row numbers, as pandas writes a column or all the rows."""
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdigit() for key in value)


def _is_one_conversation(name: str, cells: list[Any]) -> bool:
    """Return whether a list holds the turns of one row, and not a cell for each of many rows."""
    if fold(name) not in CHAT_COLUMNS:
        return is_turns(cells)
    first = parsed(cells[0]) if cells else None
    if isinstance(first, Mapping):
        return not any(fold(key) in CHAT_COLUMNS for key in first)
    return not (isinstance(first, list) and any(isinstance(turn, Mapping) for turn in first))


def _transposed(columns: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    if len({len(cells) for cells in columns.values()}) > 1:
        lengths = listed(f"{name} has {len(cells):,}" for name, cells in columns.items())
        raise DataError(f"its columns differ in length: {lengths}")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def rows_within(data: Mapping[str, Any], split: str | None = None) -> Iterator[Any] | None:
    """Return the rows of data that is stored by column or under one key.

    Return None if the data is itself one row.
    """
    if _is_indexed(data):
        return iter(data.values())
    if data and all(map(_is_indexed, data.values())):
        numbers = list(next(iter(data.values())))
        if any(list(cells) != numbers for cells in data.values()):
            raise DataError("its columns differ in their row numbers")
        return _transposed({name: list(cells.values()) for name, cells in data.items()})
    lists = {name: cells for name, cells in data.items() if isinstance(cells, list)}
    if any(fold(name) in PROMPT_COLUMNS for name in data.keys() - lists.keys()):
        return None
    if not lists or any(_is_one_conversation(name, cells) for name, cells in lists.items()):
        return None
    if {"columns", "data"} <= lists.keys():
        names = [str(name) for name in lists["columns"]]
        if not all(isinstance(row, list) and len(row) == len(names) for row in lists["data"]):
            raise DataError("each row under 'data' needs one value for each of the 'columns'")
        return (dict(zip(names, row, strict=True)) for row in lists["data"])
    nested = [name for name, cells in lists.items() if cells and isinstance(cells[0], Mapping)]
    if (split or "train") in lists and not any(fold(name) in PROMPT_COLUMNS for name in lists):
        return iter(lists[split or "train"])
    if len(lists) == 1:
        [(name, cells)] = lists.items()
        if nested or fold(name) in ("data", "rows", "examples", "items"):
            return iter(cells)
    return _transposed(lists)
