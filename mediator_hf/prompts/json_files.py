"""Stream the rows of JSON and JSON Lines files."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import DataError

from .columns import MAX_DEPTH
from .lines import Rows, most_rows, open_text, text_rows, too_repetitive
from .route_logs import is_cut_short

logger = logging.getLogger(__name__)

# One item may be a whole data set that is stored by column.
MAX_ITEM_CHARACTERS = 100_000_000
MAX_ITEM_VALUES = 2_000_000
CHUNK_CHARACTERS = 65536


def json_lines(path: Path) -> Rows:
    """Yield the value on each line. A file that starts as indented JSON does is read as that.

    A line of a route log that was cut short, perhaps within a character, is left out.
    """
    before = ""
    for count, (place, line) in enumerate(text_rows(path, "surrogateescape")):
        if count == 0 and line.strip() in ("[", "{"):
            yield from json_items(path)
            return
        try:
            row = json.loads(line.encode(errors="surrogateescape").decode())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            if is_cut_short(line, before):
                logger.warning("%s: this request was not logged whole, and is left out.", place)
                continue
            if isinstance(error, UnicodeDecodeError):
                raise
            raise DataError(
                f"{place}: not valid JSON ({error.msg}, column {error.colno}). JSON Lines has one "
                "row a line; an array of rows belongs in a .json file"
            ) from error
        except (RecursionError, ValueError) as error:
            raise DataError(f"{place}: nested too deeply, or a number is too long") from error
        before = line
        yield place, row


class _Items:
    """This builds one item at a time from ijson's events, and refuses one that is too large.

    `json.load` would hold the whole file. `ijson.items` has no limits, and keeps a path for each
    level of nesting, which takes quadratic memory.
    """

    def __init__(self, file: IO[str]) -> None:
        self.file, self.characters = file, 0

    def chunks(self) -> Iterator[bytes]:
        # The parser scans an unfinished string again for each chunk, so the chunks grow with it.
        while chunk := self.file.read(max(CHUNK_CHARACTERS, min(self.characters // 8, 1 << 22))):
            self.characters += len(chunk)
            if self.characters > MAX_ITEM_CHARACTERS:
                raise DataError(f"longer than {MAX_ITEM_CHARACTERS:,} characters; use JSON Lines")
            yield chunk.encode()

    def __iter__(self) -> Iterator[object]:
        import ijson

        builder, depth, values, in_array = ijson.ObjectBuilder(), 0, 0, False
        # Without use_float, a number of thousands of digits crashes ijson's C parser.
        chunks = ijson.from_iter(self.chunks())
        for event, value in ijson.basic_parse(chunks, multiple_values=True, use_float=True):
            if (values := values + 1) > MAX_ITEM_VALUES:
                raise DataError(f"more than {MAX_ITEM_VALUES:,} values; use JSON Lines")
            if depth == 0 and event == ("end_array" if in_array else "start_array"):
                in_array = not in_array
                continue
            if event in ("start_map", "start_array"):
                depth += 1
            elif event in ("end_map", "end_array"):
                depth -= 1
            if depth > MAX_DEPTH:
                raise DataError(f"nested more than {MAX_DEPTH} deep")
            builder.event(event, value)
            if depth == 0:
                yield builder.value
                builder, values, self.characters = ijson.ObjectBuilder(), 0, 0


def json_items(path: Path) -> Rows:
    """Yield the items of an array, or values that follow each other as `datasets` writes them."""
    import ijson

    number, most = 0, most_rows(path)
    with open_text(path) as file:
        try:
            for number, row in enumerate(_Items(file), 1):
                if number > most:
                    break
                yield f"{path}, item {number}", row
        except DataError as error:
            raise DataError(f"{path}, item {number + 1}: {error}") from error
        except ijson.JSONError as error:
            # After its first line, the parser quotes the text around the fault.
            cause, _, near = str(error).partition("\n")
            advice = "; write null in place of NaN" if "NaN" in near else ""
            raise DataError(
                f"{path}, at item {number + 1}: not valid JSON ({one_line(cause, 200)}){advice}"
            ) from error
    if number > most:
        raise too_repetitive(path)
