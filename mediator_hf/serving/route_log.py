"""Write a line for each routed prompt, in the form of a file of corrections with no label set."""

import json
import logging
import os
import re
import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mediator_hf.prompts.labelled import read_labelled
from mediator_hf.runtime.errors import DataError, OptionError
from mediator_hf.validation import user_path

logger = logging.getLogger(__name__)

SUFFIXES = (".jsonl", ".ndjson")
# JSON leaves these as they are, but a terminal obeys them, or an editor breaks the line at them.
CONTROLS = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class RouteLog:
    """A file of JSON lines that only its owner can read, since it holds users' text.

    It is opened for each write, so it can be moved away or edited while the server runs.
    """

    def __init__(self, path: str | Path) -> None:
        self.path, self._lock, self._is_failing = (
            user_path(path).absolute(),
            threading.Lock(),
            False,
        )
        if self.path.suffix.lower() not in SUFFIXES:
            raise OptionError(f"route_log: the name must end in .jsonl; got {str(path)!r}")
        try:
            self._append(b"")
        except OSError as error:
            raise OptionError(f"cannot write the route log {path}: {error.strerror}") from error

    def write(self, rows: list[dict[str, Any]], tokenizer: Any) -> bool:
        """Add the rows, and return whether that worked. No request fails for want of its line."""
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        text = "".join(_line(row | {"time": time}, tokenizer) for row in rows)
        with self._lock:
            try:
                self._append(text.encode())
            except OSError as error:
                if not self._is_failing:
                    logger.warning("Cannot write the route log %s: %s", self.path, error.strerror)
                self._is_failing = True
            else:
                self._is_failing = False
            return not self._is_failing

    def _append(self, lines: bytes) -> None:
        """Write whole lines or none, in one call, since vLLM may have several servers."""

        def private(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        with open(self.path, "a+b", buffering=0, opener=private) as file:
            if lines and file.seek(0, os.SEEK_END):
                # Some editors drop the last line break.
                file.seek(-1, os.SEEK_END)
                lines = lines if file.read(1) == b"\n" else b"\n" + lines
            if (written := file.write(lines)) < len(lines):
                file.truncate(file.tell() - written)
                raise OSError(0, "the disk is full")


def _line(row: dict[str, Any], tokenizer: Any) -> str:
    """Return a row's line. A prompt that would stop a reader of the whole file is set aside."""
    try:
        read_labelled([row], ())[0].prompt(tokenizer)
    except DataError:
        asked = {name: row.pop(name) for name in ("prompt", "messages", "tools") if name in row}
        row |= {"prompt": None, "unreadable": asked}
    text = json.dumps(row, ensure_ascii=False)
    return CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"
