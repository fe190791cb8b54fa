"""Stream the rows of CSV and TSV files, as spreadsheets save them and as people type them.

The `csv` module splits every line. This decides what it cannot: which line is the header, and
whether a quote is a spreadsheet's or only part of a prompt.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mediator_hf.runtime.errors import DataError
from mediator_hf.validation import escaped

from .columns import MAX_CHARACTERS, fold, listed
from .lines import MAX_LINE_CHARACTERS, Rows, lines
from .source import format_of

MAX_TITLE_LINES = 20
MAX_COLUMNS = 10_000
MAX_MISSING_CELLS = 100

# A record is the number of the line on which a row starts, and the row's cells.
Records = Iterator[tuple[int, list[str]]]


class QuotingError(DataError):
    """The quotes do not read as a spreadsheet's."""


@dataclass(frozen=True)
class Table:
    """This is the part of a file from its `header`, which is line number `start`, to its end."""

    path: Path
    start: int
    header: str
    delimiter: str

    @cached_property
    def separators(self) -> int:
        return self.header.count(self.delimiter)

    @cached_property
    def is_even(self) -> bool:
        """Return whether each line is as wide as the header if quotes are taken as text."""
        return all(len(cells) == self.separators + 1 for _, cells in self._unquoted_records())

    def records(self) -> Records:
        """Yield the header and the rows.

        Many TSV files have no quoting. One is read so if only that gives rows of even width.
        """
        if self.delimiter == "\t" and self.separators and '"' not in self.header:
            try:
                for _ in self._quoted_records():
                    pass
            except QuotingError:
                if not self.is_even:
                    raise
                return self._unquoted_records()
        return self._quoted_records()

    def _lines(self) -> Iterator[str]:
        return itertools.islice(lines(self.path), self.start - 1, None)

    def _unquoted_records(self) -> Records:
        reader = csv.reader(self._lines(), delimiter=self.delimiter, quoting=csv.QUOTE_NONE)
        for number, cells in enumerate(reader, self.start):
            if self.delimiter.join(cells).strip():
                yield number, cells

    def _quoted_records(self) -> Records:
        # These are the lines of the record that is being read.
        typed: list[str] = []

        def watched_lines() -> Iterator[str]:
            length = 0
            for line in self._lines():
                length = len(line) + (length if typed else 0)
                if length > MAX_LINE_CHARACTERS:
                    raise csv.Error(f"a row runs on for over {MAX_LINE_CHARACTERS:,} characters")
                typed.append(line)
                yield line

        # A response's leading space counts, unless the header shows that cells are typed "a, b".
        spaced = f"{self.delimiter} " in self.header
        reader = csv.reader(
            watched_lines(), delimiter=self.delimiter, skipinitialspace=spaced, strict=True
        )
        number = self.start
        try:
            for cells in reader:
                if self._joins_rows(typed, cells):
                    raise QuotingError(
                        f"{self.path}, line {number}: a quote opens here and closes on line "
                        f"{number + len(typed) - 1}, which joins what look like separate rows. If "
                        "it is stray, remove it; if it is meant, quote the header too"
                    )
                yield number, cells
                number += len(typed)
                typed.clear()
        except csv.Error as error:
            fault = f"unbalanced quotes ({escaped(str(error))})"
            raise QuotingError(f"{self.path}, line {number}: {fault}") from error

    def _joins_rows(self, typed: list[str], cells: list[str]) -> bool:
        """Return whether a record's lines would be whole rows if its quotes were mere text."""
        if self.header.startswith('"') or '"' not in typed[0]:
            return False
        filled = [line for line in typed if line.strip()]
        if self.delimiter != "\t":
            # Commas are common in text, so only the whole file can show this.
            return len(filled) > 1 and self.separators > 0 and self.is_even
        tabs = self.separators
        if len(typed) == 1:
            return len(cells) <= tabs == typed[0].count("\t")
        if not tabs:
            # Only a program doubles its quotes.
            return len(filled) > 1 and not any('""' in line for line in filled)
        # A line whose only tabs lead it is more likely indented code than a row.
        rows = (line for line in filled if "\t" in line.lstrip("\t"))
        whole = sum(line.rstrip().count("\t") <= tabs <= line.count("\t") for line in rows)
        return whole >= 2 and 2 * whole >= len(filled)


def _find_table(path: Path, known: Collection[str]) -> Table:
    """Return the table that starts at the first line with text.

    That line is taken for a title or a comment if a wider one below it has a `known` name.
    """
    filled = ((number, line) for number, line in enumerate(lines(path), 1) if line.strip(" \t\n,;"))
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    first, widest = None, 0
    for number, line in itertools.islice(filled, MAX_TITLE_LINES):
        if first is None and (declared := re.fullmatch(r"sep=([^\"\n])\n", line)):
            delimiters = declared[1]
            continue
        # Only the header can tell the delimiter: prompts are full of commas and semicolons.
        table = Table(path, number, line, max(delimiters, key=line.count))
        first = first or table
        [cells] = csv.reader(
            [line[:MAX_CHARACTERS]], delimiter=table.delimiter, quoting=csv.QUOTE_NONE
        )
        names = [name for cell in cells[:MAX_COLUMNS] if (name := fold(cell).strip('"'))]
        if len(names) > widest and any(name in known for name in names):
            return table
        if line.startswith("```"):
            raise DataError(f"{path}, line {number}: a Markdown fence; remove it and its partner")
        if not line.startswith("#"):
            widest = max(widest, len(names))
    return first or Table(path, 1, "", delimiters[0])


def _column_names(place: str, cells: list[str]) -> list[str]:
    if len(cells) > MAX_COLUMNS:
        raise DataError(f"{place}: more than {MAX_COLUMNS:,} columns")
    names = [cell.strip() for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{place}: the column {repeated[0][:80]!r} appears twice")
    return names


def table_rows(path: Path, known: Collection[str]) -> Rows:
    """Yield each row as a mapping from the names of the columns.

    `known` are the lower-case names by which the header is found under a title.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    table = _find_table(path, known)
    names: list[str] = []
    for number, cells in table.records():
        place = f"{path}, line {number}"
        if not "".join(cells).strip():
            continue
        if not names:
            names = _column_names(place, cells)
            continue
        if "".join(cells[len(names) :]).strip() or len(names) - len(cells) > MAX_MISSING_CELLS:
            raise DataError(
                f"{place}: {len(cells)} cells, but the header ({listed(names)[:80]}) has "
                f"{len(names)}. The first row must name the columns, and text that contains "
                f"{table.delimiter!r} must be in double quotes"
            )
        # Files that were joined repeat the header.
        if [cell.strip() for cell in cells[: len(names) + 1]] != names:
            yield place, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
