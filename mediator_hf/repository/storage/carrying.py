"""Carry a weight file that an edit leaves alone into its output, without reading or copying it.

The output links to the file, and lists the checksum that it had. So damage to it still shows.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import CHECKSUMS

from .checksums import Checksum, file_checksum


def link_or_copy(path: Path, target: Path, checksum: Checksum | None) -> None:
    """Make `target` a hard link to `path`, or else a copy, which must have the `checksum`."""
    # A symbolic link leads into a store such as the Hub's cache, which must stay apart.
    if not path.is_symlink():
        with suppress(OSError):
            return os.link(path, target)
    shutil.copyfile(path, target)
    if checksum not in (None, file_checksum(target)):
        raise RepositoryError(
            f"{path.parent} is damaged: the hash of {path.name} is not the one in {CHECKSUMS}. "
            "Copy or download it again."
        )
    return None


def is_linked(path: Path) -> bool:
    return path.stat().st_nlink > 1


def untouched_files(folder: Path, checksums: Mapping[str, Checksum]) -> set[str]:
    """Return the listed files that nothing has written to since their checksums were made."""
    if not checksums:
        return set()
    listed_at, untouched = (folder / CHECKSUMS).stat().st_mtime_ns, set()
    for name, checksum in checksums.items():
        with suppress(OSError):
            status = (folder / name).stat()
            if status.st_mtime_ns < listed_at and status.st_size == checksum["bytes"]:
                untouched.add(name)
    return untouched


def carried_checksums(
    source: Path, checksums: Mapping[str, Checksum], folder: Path
) -> dict[str, Checksum]:
    """Return the `checksums` of the files in `source` that `folder` links to by their names."""
    carried = {}
    for name, checksum in checksums.items():
        with suppress(OSError):
            if (folder / name).samefile(source / name):
                carried[name] = checksum
    return carried
