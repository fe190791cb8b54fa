"""Ties weight files to their config: each file holds an id, and config.json lists the ids.

An id is a hash of the file's tensors. So the same inputs give the same ids, and a shard that an
edit leaves alone stays the same file.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .errors import RepositoryError

ID_KEY, ID_DIGITS = "shard_id", 16
METADATA = "__metadata__"
# safetensors' own limit.
LONGEST_HEADER = 100_000_000
CHUNK = 1 << 22


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, str], int]:
    """A safetensors file's tensors, its metadata, and the offset of its data."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = dict(json.loads(file.read(length) if length <= LONGEST_HEADER else b""))
        return tensors, dict(tensors.pop(METADATA, None) or {}), 8 + length
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise RepositoryError(f"{path.name} is truncated or damaged: {error}") from error


def shard_id(path: Path) -> str | None:
    return read_header(path)[1].get(ID_KEY) if path.suffix == ".safetensors" else None


def shard_ids(paths: Iterable[Path]) -> list[str]:
    return sorted(filter(None, map(shard_id, paths)))


def check_shard_ids(paths: Iterable[Path], listed: Sequence[str] | None) -> None:
    found = {path.name: shard_id(path) for path in paths}
    # With no id at all, the weights are an earlier release's, or another tool saved them all again.
    foreign = [name for name, own in found.items() if own not in (listed or ())]
    if foreign and any(found.values()):
        # An earlier release's config lists none, and its own shards hold none.
        name = next(name for name in foreign if listed or found[name])
        raise RepositoryError(
            f"The repository is damaged: {name} and config.json are from different merges. Copy "
            "or download all of one merge into an empty folder."
        )


def _header(tensors: dict[str, Any], metadata: dict[str, str]) -> bytes:
    text = json.dumps({METADATA: dict(sorted(metadata.items()))} | tensors, separators=(",", ":"))
    text += " " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text.encode()


def _laid_out(tensors: dict[str, Any]) -> dict[str, Any]:
    """End to end, with the widest types first so that every tensor is aligned."""

    def order(key: str) -> tuple[int, str]:
        bits = re.search(r"\d+", tensors[key]["dtype"])
        return -int(bits[0] if bits else 8), key

    placed, end = {}, 0
    for key in sorted(tensors, key=order):
        start, stop = tensors[key]["data_offsets"]
        placed[key] = tensors[key] | {"data_offsets": [end, end := end + stop - start]}
    return placed


def join_shards(parts: Sequence[Path], target: Path) -> None:
    """Move the tensors of `parts` into one file with an id. `target` may be the last of them.

    The safetensors library writes only what is all in memory, so this copies the bytes itself.
    """
    headers = {part: read_header(part) for part in parts}
    placed = _laid_out({key: own for header in headers.values() for key, own in header[0].items()})
    metadata = headers[parts[0]][1] | {ID_KEY: "0" * ID_DIGITS}
    data, digests = len(_header(placed, metadata)), {}
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as joined:
            for part, (tensors, _, offset) in headers.items():
                with part.open("rb") as file:
                    for key, entry in tensors.items():
                        (start, stop), digest = entry["data_offsets"], hashlib.sha256()
                        file.seek(offset + start)
                        joined.seek(data + placed[key]["data_offsets"][0])
                        for place in range(start, stop, CHUNK):
                            joined.write(chunk := file.read(min(CHUNK, stop - place)))
                            digest.update(chunk)
                        digests[key] = digest.hexdigest()
                if part != target:
                    # At once, so that the disk never holds the model twice.
                    part.unlink()
            contents = json.dumps([placed, digests], sort_keys=True).encode()
            metadata[ID_KEY] = hashlib.sha256(contents).hexdigest()[:ID_DIGITS]
            joined.seek(0)
            joined.write(_header(placed, metadata))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
