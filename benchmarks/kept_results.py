"""Keep a benchmark's finished results in files, so that a stopped run goes on where it was."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def kept(file: Path, compute: Callable[[], Any]) -> Any:
    """Return the JSON in `file`, after computing and writing it if it is missing."""
    if not file.exists():
        text = json.dumps(compute())
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".unfinished")
        unfinished.write_text(text)
        unfinished.rename(file)
    return json.loads(file.read_text())
