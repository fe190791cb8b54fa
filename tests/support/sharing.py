"""Build a folder once for all the workers of a test run. Copy one before changing it."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock

# conftest.py sets this before the first test.
root: Path | None = None


def shared_folder(key, build):
    """Return the folder that `build(folder)` fills the first time that this key is asked for."""
    place = root / f"shared-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    with FileLock(place.with_suffix(".lock")):
        if not place.with_suffix(".done").exists():
            shutil.rmtree(place, ignore_errors=True)
            place.mkdir()
            build(place)
            place.with_suffix(".done").touch()
    return place
