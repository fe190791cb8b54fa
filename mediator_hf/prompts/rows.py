"""Streams the rows of a file or a Hub data set, each with its place for error messages."""

# Unlike pathlib, os.path answers "no" for a name that is too long or not permitted.
# ruff: noqa: PTH110, PTH112

import csv
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mediator_hf.prompts.source import HUB_ID, SUFFIXES, format_of, is_file_name
from mediator_hf.runtime.errors import DataError

MAX_LINE_CHARACTERS = 16_000_000
MAX_HUB_ROWS = 100_000

Rows = Iterator[tuple[str, Any]]


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _lines(path: Path) -> Iterator[str]:
    with _open(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise DataError(
                    f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters"
                )
            if "\0" in line:
                raise DataError(f"{path}, line {number}: a NUL character; save it as UTF-8 text")
            yield line


def _text(path: Path) -> Rows:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", line.rstrip()


def _json_lines(path: Path) -> Rows:
    for place, line in _text(path):
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise DataError(
                f"{place}: not valid JSON ({error.msg}, column {error.colno}). JSON Lines has one "
                "row a line; an array of rows belongs in a .json file"
            ) from error
        except (RecursionError, ValueError) as error:
            raise DataError(f"{place}: nested too deeply, or a number is too long") from error


def _json(path: Path) -> Rows:
    """An array of rows, or rows one after another, as `datasets` writes under this suffix."""
    import ijson

    with _open(path, "rt", encoding="utf-8-sig") as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        chunks = ijson.from_iter(chunk.encode() for chunk in iter(lambda: file.read(65536), ""))
        rows = ijson.items(chunks, "item" if is_array else "", multiple_values=True, use_float=True)
        number = 0
        try:
            for number, row in enumerate(rows, 1):
                yield f"{path}, item {number}", row
        except ijson.JSONError as error:
            cause = str(error).splitlines()[0]
            raise DataError(f"{path}, at item {number + 1}: not valid JSON ({cause})") from error


def _table(path: Path) -> Rows:
    # Only the header can tell the delimiter: prompts are full of commas and semicolons.
    first = next((line for line in _lines(path) if line.strip(" \t\n,;")), "")
    declared = re.fullmatch(r"sep=(.)\n", first)
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    delimiter = declared[1] if declared else max(delimiters, key=first.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # A response's leading space counts, unless the header shows that cells are typed "a, b".
    spaced = f"{delimiter} " in first
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not "".join(cells).strip() or (declared and not header and cells[0] == "sep="):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise DataError(f"{place}: the column {repeated[0]!r} appears twice")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise DataError(
                    f"{place}: {len(cells)} cells, but the header ({', '.join(header)[:80]}) has "
                    f"{len(header)}. The first row must name the columns, and text that contains "
                    f"{delimiter!r} must be in double quotes"
                )
            elif [cell.strip() for cell in cells] != header:
                yield place, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: unbalanced quotes ({error})") from error


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with _open(path, "rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            batches = (batch.to_pylist() for batch in table.iter_batches(batch_size=256))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is not a readable Parquet file: {error}") from error


READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _text,
}


def _file(path: Path) -> Rows:
    if format_of(path) not in READERS:
        raise DataError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    try:
        yield from READERS[format_of(path)](path)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read {path}: {cause}") from error


def _data_set(source: str, split: str, **identity: str | None) -> Rows:
    import datasets

    try:
        rows = datasets.load_dataset(split=split, streaming=True, **identity)
        for number, row in enumerate(itertools.islice(rows, MAX_HUB_ROWS), 1):
            yield f"{source}, row {number}", row
    except Exception as error:  # datasets passes on the errors of all its file and network layers.
        cause = " ".join(str(error).split())[:300]
        raise DataError(
            f"{source} is neither a file nor a readable data set (OWNER/NAME[:SUBSET]): {cause}"
        ) from error


def placed_rows(source: str, split: str | None = None) -> Rows:
    """Each row as stored, with the words that tell a user where to find it."""
    if os.path.isdir(source):
        return _data_set(source, split or "train", path=source)
    if os.path.exists(source) or is_file_name(source):
        return _file(Path(source))
    if not (hub := re.fullmatch(HUB_ID, source)):
        raise DataError(f"{source} is neither a file nor the id of a Hub data set")
    return _data_set(
        source, split or "train", path=hub["name"], name=hub["subset"], revision=hub["revision"]
    )


def as_columns(place: str, row: object) -> dict[str, Any]:
    """Bare text is a prompt, and a bare list is a conversation."""
    if isinstance(row, str):
        return {"prompt": row}
    if isinstance(row, list):
        return {"messages": row}
    if not isinstance(row, dict):
        raise DataError(f"{place}: expected text or named columns, got {type(row).__name__}")
    return row


def read_rows(path: str | Path, split: str | None = None) -> Iterator[dict[str, Any]]:
    """The rows of a file or Hub data set, one at a time, with the columns as named there."""
    for place, row in placed_rows(str(path), split):
        yield as_columns(place, row)
