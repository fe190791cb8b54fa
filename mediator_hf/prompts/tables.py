"""Streams the rows of CSV and TSV files, as spreadsheets save them and as people type them."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import printable

from .columns import fold, listed
from .lines import MAX_LINE_CHARACTERS, Rows, lines
from .source import format_of

MAX_TITLE_LINES = 20
MAX_COLUMNS = 10_000
MAX_MISSING_CELLS = 100

Records = Iterator[tuple[int, list[str]]]


class QuotingError(DataError):
    """The quotes do not read as a spreadsheet's."""


@dataclass(frozen=True)
class Header:
    path: Path
    number: int
    text: str
    delimiter: str

    @property
    def names(self) -> list[str]:
        """Only to recognise it by, since a quoted name may hold the delimiter."""
        return [fold(cell).strip('"') for cell in self.text.split(self.delimiter, MAX_COLUMNS)]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @cached_property
    def separators(self) -> int:
        return self.text.count(self.delimiter)

    def split_lines(self) -> Records:
        """The header and the lines below it, with quotes taken as text."""
        for number, line in enumerate(lines(self.path), 1):
            if number >= self.number and line.strip():
                yield number, line.removesuffix("\n").split(self.delimiter)

    @cached_property
    def is_even(self) -> bool:
        return all(len(cells) == self.separators + 1 for _, cells in self.split_lines())


def _header(path: Path, known: Collection[str]) -> Header:
    """The first line with text, unless that is a title or comment above one with a known name."""
    filled = ((number, own) for number, own in enumerate(lines(path), 1) if own.strip(" \t\n,;"))
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    first, widest = None, 0
    for number, text in itertools.islice(filled, MAX_TITLE_LINES):
        if first is None and (declared := re.fullmatch(r"sep=([^\"\n])\n", text)):
            delimiters = declared[1]
            continue
        # Only the header can tell the delimiter: prompts are full of commas and semicolons.
        own = Header(path, number, text, max(delimiters, key=text.count))
        first = first or own
        if own.filled > widest and any(name in known for name in own.names):
            return own
        if text.startswith("```"):
            raise DataError(f"{path}, line {number}: a Markdown fence; remove it and its partner")
        widest = max(widest, 0 if text.startswith("#") else own.filled)
    return first or Header(path, 1, "", delimiters[0])


def _fuses_rows(typed: list[str], cells: list[str], header: Header) -> bool:
    """Whether the lines of one record would make whole rows if its quotes were mere text."""
    if header.text.startswith('"') or '"' not in typed[0]:
        return False
    filled, tabs = [line for line in typed if line.strip()], header.separators
    if header.delimiter != "\t":
        # Commas are common in text, so only the whole file can show this.
        return len(filled) > 1 and tabs > 0 and header.is_even
    if len(typed) == 1:
        return len(cells) <= tabs == typed[0].count("\t")
    if not tabs:
        # Only a program doubles its quotes.
        return len(filled) > 1 and not any('""' in line for line in filled)
    # A line whose only tabs lead it is more likely indented code than a row.
    rows = (line for line in filled if "\t" in line.lstrip("\t"))
    whole = sum(line.rstrip().count("\t") <= tabs <= line.count("\t") for line in rows)
    return whole >= 2 and 2 * whole >= len(filled)


def _quoted(header: Header) -> Records:
    typed: list[str] = []
    path, number = header.path, header.number

    def watched() -> Iterator[str]:
        length = 0
        for line in itertools.islice(lines(path), header.number - 1, None):
            length = len(line) + (length if typed else 0)
            if length > MAX_LINE_CHARACTERS:
                raise csv.Error(f"a row runs on for over {MAX_LINE_CHARACTERS:,} characters")
            typed.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # A response's leading space counts, unless the header shows that cells are typed "a, b".
    spaced = f"{header.delimiter} " in header.text
    reader = csv.reader(watched(), delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if _fuses_rows(typed, cells, header):
                raise QuotingError(
                    f"{path}, line {number}: a quote opens here and closes on line "
                    f"{number + len(typed) - 1}, which joins what look like separate rows. If it "
                    "is stray, remove it; if it is meant, quote the header too"
                )
            yield number, cells
            number += len(typed)
            typed.clear()
    except csv.Error as error:
        cause = printable(str(error))
        raise QuotingError(f"{path}, line {number}: unbalanced quotes ({cause})") from error


def _records(header: Header) -> Records:
    """Many TSV files have no quoting. One is read so if only that gives rows of even width."""
    if header.delimiter == "\t" and header.separators and '"' not in header.text:
        try:
            deque(_quoted(header), maxlen=0)
        except QuotingError:
            if not header.is_even:
                raise
            return header.split_lines()
    return _quoted(header)


def table_rows(path: Path, known: Collection[str]) -> Rows:
    """`known` are the lower-case names by which the header is found under a title."""
    found, header = _header(path, known), list[str]()
    for number, cells in _records(found):
        place = f"{path}, line {number}"
        if not "".join(cells).strip():
            continue
        if not header:
            if len(cells) > MAX_COLUMNS:
                raise DataError(f"{place}: more than {MAX_COLUMNS:,} columns")
            header = [cell.strip() for cell in cells]
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                raise DataError(f"{place}: the column {repeated[0][:80]!r} appears twice")
        elif "".join(cells[len(header) :]).strip() or len(header) - len(cells) > MAX_MISSING_CELLS:
            raise DataError(
                f"{place}: {len(cells)} cells, but the header ({listed(header)[:80]}) has "
                f"{len(header)}. The first row must name the columns, and text that contains "
                f"{found.delimiter!r} must be in double quotes"
            )
        elif [cell.strip() for cell in cells[: len(header) + 1]] != header:
            yield place, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
