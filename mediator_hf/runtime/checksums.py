"""checksums.json: the size and SHA-256 of every file that mediator-hf wrote into a folder."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import TypedDict

from .configuration_mediator import is_hex, record, whole_number
from .errors import RepositoryError

CHECKSUMS = "checksums.json"
WRITER = "mediator-hf"


class Checksum(TypedDict):
    bytes: int
    sha256: str


def file_checksum(path: Path) -> Checksum:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            digest.update(chunk)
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


def _is_inside(name: str) -> bool:
    # This class knows both kinds of separator.
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def read_checksums(folder: Path) -> dict[str, Checksum]:
    """By path from the folder. Empty for a folder of an earlier release, which has none."""
    if not (folder / CHECKSUMS).is_file():
        return {}
    try:
        saved = json.loads((folder / CHECKSUMS).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RepositoryError(f"The repository is damaged: {CHECKSUMS}: {error}") from error
    is_checksum = record(bytes=whole_number(0), sha256=is_hex)
    is_ours = record(written_by=lambda name: name == WRITER, files=record())
    if not is_ours(saved) or not all(
        _is_inside(name) and is_checksum(own) for name, own in saved["files"].items()
    ):
        raise RepositoryError(f"The repository is damaged: {CHECKSUMS} is no list of its files.")
    return saved["files"]
