"""Read a server's route log, which grows without end and may have lines that were cut short."""

import logging
from collections import deque
from collections.abc import Mapping
from heapq import merge
from itertools import chain, islice
from typing import Any

from .columns import LABEL_COLUMNS, fold, is_blank
from .lines import Rows

logger = logging.getLogger(__name__)

# The server starts every line so, and a line that a person has labelled no longer does.
UNLABELLED_START = '{"expert": null, "routed_to": '


def is_cut_short(line: str, before: str) -> bool:
    """Return whether a line that is not JSON is the start of one that the server was writing.

    It has no label, so no correction is lost with it. A mistyped label is no such line. One that
    is too short to tell by counts only if the line `before` it is a log's.
    """
    is_stub = UNLABELLED_START.startswith(line) and '"routed_to": ' in before
    return is_stub or line.startswith(UNLABELLED_START)


def _is_logged(row: object) -> bool:
    return isinstance(row, Mapping) and "routed_to" in row


def _is_unlabelled(row: Any) -> bool:
    """Return whether a row is a line of a route log to which nobody has added a label."""
    if not _is_logged(row):
        return False
    return all(is_blank(value) for name, value in row.items() if fold(name) in LABEL_COLUMNS)


def latest_rows(rows: Rows, origin: str, most: int) -> Rows:
    """Yield the rows in order, less the earliest unlabelled ones of a log that has over `most`.

    A file that does not start as a log is passed on as it is. If a log's labelled rows alone are
    too many, more than `most` are yielded.
    """
    first = [*islice(rows, 1)]
    rows = chain(first, rows)
    if not any(_is_logged(row) for _, row in first):
        yield from rows
        return
    kept: list[tuple[int, tuple[str, Any]]] = []
    latest: deque[tuple[int, tuple[str, Any]]] = deque()
    count = 0
    for count, placed in enumerate(rows, 1):
        (latest if _is_unlabelled(placed[1]) else kept).append((count, placed))
        if len(kept) > most:
            break
        if len(kept) + len(latest) > most:
            latest.popleft()
    if len(kept) <= most < count:
        logger.warning(
            "%s has %s rows. Those with a label are read, and the latest %s of the others.",
            *(origin, f"{count:,}", f"{len(latest):,}"),
        )
    yield from (placed for _, placed in merge(kept, latest))
