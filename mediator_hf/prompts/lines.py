"""Open a file, gzipped or not, and read its lines within limits."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mediator_hf.runtime.errors import DataError

MAX_LINE_CHARACTERS = 16_000_000
# A file may have this many rows, and one more for each of its bytes.
FREE_ROWS = 250_000

# Each row comes with its place, such as "math.csv, line 7", for error messages.
Rows = Iterator[tuple[str, Any]]


def open_file(path: Path, mode: str, **options: Any) -> IO[Any]:
    """Open a file, through gzip if its name ends in .gz."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    return open_file(path, "rt", encoding="utf-8-sig", errors=errors)


def most_rows(path: Path) -> float:
    """Return how many rows a file may have.

    Compression lets a tiny file repeat one row for hours. A pipe has no size to go by.
    """
    return FREE_ROWS + path.stat().st_size if path.is_file() else float("inf")


def too_repetitive(path: Path) -> DataError:
    """Return the error for a file that has more than `most_rows`."""
    return DataError(
        f"{path} unpacks to more than {most_rows(path):,} rows, more than it has bytes, so nearly "
        "all are repeats or blank; remove those"
    )


def lines(path: Path, errors: str = "strict") -> Iterator[str]:
    """Yield every line of a text file with its line end, and refuse one that is too long."""
    most, number = most_rows(path), 0
    with open_text(path, errors) as file:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise DataError(
                    f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters"
                )
            if "\0" in line:
                raise DataError(f"{path}, line {number}: a NUL character; save it as UTF-8 text")
            if number > most:
                raise too_repetitive(path)
            # Files that were joined keep their byte-order marks.
            yield line.removeprefix("\ufeff")


def text_rows(path: Path, errors: str = "strict") -> Rows:
    """Yield each line that is not blank, without its trailing spaces."""
    for number, line in enumerate(lines(path, errors), 1):
        if line.strip():
            yield f"{path}, line {number}", line.rstrip()
