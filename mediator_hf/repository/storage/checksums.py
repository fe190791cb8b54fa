"""Keep the size and SHA-256 of every file that mediator-hf writes in a folder's checksums.json."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, TypedDict

from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import CHECKSUMS, read_json

WRITER = "mediator-hf"


class Checksum(TypedDict):
    bytes: int
    sha256: str


def file_checksum(path: Path) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def content_checksum(content: bytes) -> Checksum:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def checksums_file(checksums: Mapping[str, Checksum]) -> bytes:
    return json.dumps({"written_by": WRITER, "files": checksums}, indent=1, sort_keys=True).encode()


def write_checksums(
    folder: Path, names: Iterable[str], kept: Mapping[str, Checksum] | None = None
) -> None:
    """Hash the files `names`, and list those in `kept` as they were."""
    fresh = {name: file_checksum(folder / name) for name in names if name != CHECKSUMS}
    (folder / CHECKSUMS).write_bytes(checksums_file({**(kept or {}), **fresh}))


def _is_entry(name: str, checksum: Any) -> bool:
    """Return whether this is the checksum of a file that lies inside the folder."""
    # This class knows both kinds of separator.
    path = PureWindowsPath(name)
    if not path.parts or path.anchor or ".." in path.parts or "\0" in name:
        return False
    if not isinstance(checksum, dict):
        return False
    return isinstance(checksum.get("bytes"), int) and isinstance(checksum.get("sha256"), str)


def read_checksums(folder: Path) -> dict[str, Checksum]:
    """Return the checksums by path from the folder, or none if it has no such file."""
    if not (folder / CHECKSUMS).is_file():
        return {}
    saved = read_json(folder / CHECKSUMS)
    files = saved.get("files") if saved.get("written_by") == WRITER else None
    if not isinstance(files, dict) or not all(_is_entry(*entry) for entry in files.items()):
        raise RepositoryError(f"The repository is damaged: {CHECKSUMS} is no list of its files.")
    return files
