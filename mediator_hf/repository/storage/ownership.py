"""Tell the files that mediator-hf wrote from those of a folder's owner."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from mediator_hf.repository.code import earlier_code_in, start_of
from mediator_hf.repository.report.licences import ENCODER_NOTICE
from mediator_hf.runtime.files import (
    CARD,
    CHECKSUMS,
    CONFIG,
    GENERATION_CONFIG,
    LICENCE_FILES,
    REPORT,
    SIDE_FILES,
    WEIGHT_FILES,
)

from .checksums import Checksum, file_checksum, read_checksums
from .shards import shard_id

WEIGHT_SUFFIXES = (".safetensors", ".gguf")
# A licence, or a name that only fits a wide pattern such as *.model, may be the owner's.
MERGE_FILES = (
    *WEIGHT_FILES,
    CONFIG,
    GENERATION_CONFIG,
    CHECKSUMS,
    ENCODER_NOTICE,
    *(name for name in SIDE_FILES if "*" not in name),
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
    "additional_chat_templates/*",
)
ENGINE_FILES = (
    "engine.json",
    "vllm.yaml",
    "experts/expert-*.safetensors",
    "model.gguf",
    "probes/*.gguf",
    "probes/*/adapter_config.json",
    "probes/*/adapter_model.safetensors",
)
ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    GENERATION_CONFIG,
    "chat_template.jinja",
)
# These are left by merely looking at a folder or importing from it.
LITTER = (".DS_Store", "Thumbs.db", "*.cpython-*.pyc")


def matches(name: str, patterns: Iterable[str]) -> bool:
    # fnmatch alone lets * reach into the owner's folders.
    depth = name.count("/")
    return any(fnmatchcase(name, pattern) and pattern.count("/") == depth for pattern in patterns)


def _is_merge(folder: Path) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        report = dict(json.loads(start_of(folder / REPORT)))
        return {"recipe", "base", "experts", "model_bytes"} <= report.keys()
    return False


def _earlier_patterns(folder: Path) -> list[str]:
    """Return what we write without checksums, if the folder's report or card shows that we did."""
    if _is_merge(folder):
        return [*MERGE_FILES, *earlier_code_in(folder)]
    card = start_of(folder / CARD)
    if not re.search(r"(?m)^Exported by mediator-hf from ", card):
        return []
    stock = [name for name in MERGE_FILES if name not in ("recipe.yaml", REPORT)]
    # The card's table has a row for each adapter.
    adapters = re.findall(r"(?m)^(\w[\w.-]*) {2,}\d", card)
    return [
        *(place + name for place in ("", "base/", "router/") for name in stock),
        *(f"router/{name}" for name in earlier_code_in(folder / "router")),
        *(f"adapters/{adapter}/{name}" for adapter in adapters for name in ADAPTER_FILES),
        *(f"adapters/{adapter}.gguf" for adapter in adapters),
        *ENGINE_FILES,
    ]


def _was_swapped(path: Path, stored: Checksum, listed_at: float) -> bool:
    """Return whether the owner's weights or licence took our file's name, as in training."""
    if not path.name.endswith(WEIGHT_SUFFIXES) and not matches(path.name, LICENCE_FILES):
        return False
    status = path.stat()
    # This spares hashing a large file that nobody has touched.
    if max(status.st_mtime, status.st_ctime) < listed_at:
        return False
    with suppress(OSError):
        # A weight file that cannot be read raises an error, and is not worth keeping.
        has_id = path.suffix == ".safetensors" and shard_id(path) is not None
        return not has_id and file_checksum(path) != stored
    return False


def _ownership(folder: Path) -> Callable[[str], bool]:
    listed: dict[str, Checksum] = {}
    with suppress(OSError):
        listed = read_checksums(folder)
    patterns = [CHECKSUMS] if listed else _earlier_patterns(folder)

    def is_ours(name: str) -> bool:
        if name in listed:
            return not _was_swapped(
                folder / name, listed[name], (folder / CHECKSUMS).stat().st_mtime
            )
        is_litter = bool(patterns) and matches(name.rpartition("/")[2], LITTER)
        return is_litter or matches(name, patterns)

    return is_ours


def foreign_files(folder: Path) -> Iterator[str]:
    """Yield all in `folder` that mediator-hf did not write. It never writes a link."""
    is_ours = _ownership(folder)

    def walk(place: Path) -> Iterator[str]:
        for path in sorted(place.iterdir()):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink() or not (path.is_dir() or (path.is_file() and is_ours(name))):
                yield name
            elif path.is_dir():
                readable = os.access(path, os.R_OK | os.X_OK)
                yield from walk(path) if readable and any(path.iterdir()) else [f"{name}/"]

    return walk(folder)
