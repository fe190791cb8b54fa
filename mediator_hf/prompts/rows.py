"""Stream the rows of a file or a Hub data set, each with its place for error messages."""

# Unlike pathlib, os.path answers "no" for a name that is too long or not permitted.
# ruff: noqa: PTH110, PTH112

import itertools
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError

from .by_column import rows_within
from .columns import PROMPT_COLUMNS, fold
from .json_files import json_items, json_lines
from .lines import Rows, text_rows
from .parquet import parquet_rows, unpadded_row
from .source import HUB_ID, SUFFIXES, PromptSource, format_of, is_file_name
from .tables import table_rows
from .turns import is_turns

MAX_HUB_ROWS = 100_000


def _unpacked(path: Path, rows: Rows, split: str | None, column: str | None) -> Rows:
    """Return the rows inside a JSON file's only value if it holds them, or else `rows` again."""
    start = list(itertools.islice(rows, 2))
    only = start[0][1] if len(start) == 1 else None
    within: Iterator[Any] | None = None
    try:
        if isinstance(only, Mapping):
            is_row = isinstance(only.get(column), str)
            within = None if is_row else rows_within(only, split)
        elif isinstance(only, list) and format_of(path) != ".json" and not is_turns(only):
            within = iter(only)
    except DataError as error:
        raise DataError(f"{path}: {error}") from error
    if within is None:
        return itertools.chain(start, rows)
    return ((f"{path}, item {number}", row) for number, row in enumerate(within, 1))


def _file(path: Path, split: str | None, column: str | None) -> Rows:
    try:
        match format_of(path):
            case ".jsonl" | ".ndjson":
                yield from _unpacked(path, json_lines(path), split, column)
            case ".json":
                yield from _unpacked(path, json_items(path), split, column)
            case ".csv" | ".tsv":
                yield from table_rows(path, [fold(column)] if column else PROMPT_COLUMNS)
            case ".parquet":
                yield from parquet_rows(path)
            case ".txt":
                yield from text_rows(path)
            case _:
                raise DataError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {path}: {cause}") from error


def _data_set(source: str, split: str, most: int | None, **identity: str | None) -> Rows:
    import datasets

    try:
        rows = datasets.load_dataset(split=split, streaming=True, **identity)
        for number, row in enumerate(itertools.islice(rows, most), 1):
            yield f"{source}, row {number}", unpadded_row(row)
    except Exception as error:  # datasets passes on the errors of all its file and network layers.
        raise DataError(
            f"{source} is neither a file nor a readable data set (OWNER/NAME[:SUBSET]): "
            + one_line(str(error)[:1000], 300)
        ) from error


def placed_rows(source: str, split: str | None = None, column: str | None = None) -> Rows:
    """Return each row of a file or data set as stored, with the words that say where it is."""
    if os.path.isdir(source):
        return _data_set(source, split or "train", None, path=source)
    if os.path.exists(source) or (is_file_name(source) and source.isprintable()):
        return _file(Path(source), split, column)
    if not (hub := re.fullmatch(HUB_ID, source)):
        raise DataError(f"{one_line(source)} is neither a file nor the id of a Hub data set")
    return _data_set(
        source,
        split or "train",
        MAX_HUB_ROWS,
        path=hub["name"],
        name=hub["subset"],
        revision=hub["revision"],
    )


def source_rows(source: PromptSource, default_split: str | None = None) -> Rows:
    """Return the placed rows of a source, which may also be a list."""
    if source.source is None:
        return ((f"item {number}", row) for number, row in enumerate(source.rows or [], 1))
    return placed_rows(source.source, source.split or default_split, source.column)


def as_columns(place: str, row: object) -> Mapping[str, Any]:
    """Return a row as named columns. Bare text is a prompt, and a bare list a conversation."""
    if isinstance(row, str):
        return {"prompt": row}
    if isinstance(row, list):
        return {"messages": row}
    if not isinstance(row, Mapping):
        raise DataError(f"{place}: expected text or named columns, got {type(row).__name__}")
    return row


def read_rows(path: str | Path, split: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows of a file or Hub data set, with the columns as they are named there."""
    for place, row in placed_rows(str(path), split):
        yield dict(as_columns(place, row))
