"""Tells the files that mediator-hf wrote from those of a folder's owner."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from mediator_hf import runtime
from mediator_hf.repository.report.licences import ENCODER_NOTICE
from mediator_hf.repository.report.report import REPORT_FILE
from mediator_hf.runtime.checksums import CHECKSUMS, Checksum, file_checksum, read_checksums
from mediator_hf.runtime.loading import (
    CARD,
    GENERATION_CONFIG,
    INDEX,
    LICENCE_FILES,
    SHARDS,
    SIDE_FILES,
    WEIGHTS,
)
from mediator_hf.runtime.shard_ids import shard_id

WEIGHT_SUFFIXES = (".safetensors", ".gguf")
# A licence, or a name that only fits a wide pattern such as *.model, may be the owner's.
MERGE_FILES = (
    WEIGHTS,
    SHARDS,
    INDEX,
    "config.json",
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
# Left by merely looking at a folder or importing from it.
LITTER = (".DS_Store", "Thumbs.db", "*.cpython-*.pyc")
# Shipped code that earlier releases had. Add the old name whenever a runtime file loses it.
RETIRED_CODE = frozenset({
    "cached_route.py", "call_inputs.py", "config_checks.py", "delta.py", "delta_factors.py",
    "delta_grid.py", "delta_int4.py", "delta_sparse.py", "delta_whole.py", "early_exit.py",
    "framing.py", "int4_kernel.py", "repository.py", "router.py", "router_gaussian.py",
    "router_mlp.py", "steered_modules.py", "steering.py", "stopping.py", "terms.py",
})  # fmt: skip
# Enough for any report or card. A stranger's file of that name may be of any size.
READ_BYTES = 10_000_000


def retired_code(names: Iterable[str]) -> set[str]:
    """An earlier release's files among `names`. A few alone, such as router.py, are the owner's."""
    found = set(names) & RETIRED_CODE
    return found if 2 * len(found) > len(RETIRED_CODE) else set()


def matches(name: str, patterns: Iterable[str]) -> bool:
    # fnmatch alone lets * reach into the owner's folders.
    return any(fnmatchcase(name, own) and name.count("/") == own.count("/") for own in patterns)


def code_names() -> list[str]:
    package = Path(runtime.__file__).parents[1]
    files = [*package.glob("runtime/[!_]*.py"), *package.glob("baselines/modeling_*.py")]
    return [file.name for file in files]


def _start_of(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(READ_BYTES)
    return ""


def _is_merge(folder: Path) -> bool:
    with suppress(ValueError, TypeError, RecursionError):
        report = dict(json.loads(_start_of(folder / REPORT_FILE)))
        return {"recipe", "base", "experts", "model_bytes"} <= report.keys()
    return False


def _imported_code(folder: Path) -> set[str]:
    """A model's own files and what they import. Another training.py or errors.py is the owner's."""
    found = retired_code(path.name for path in folder.glob("*.py"))
    waiting = [name for name in code_names() if name.startswith(("modeling_", "configuration_"))]
    waiting += found
    while waiting:
        found.add(name := waiting.pop())
        imported = re.findall(r"(?m)^\s*from \.(\w+) import", _start_of(folder / name))
        waiting += {f"{module}.py" for module in imported} - found
    return found


def _earlier_patterns(folder: Path) -> list[str]:
    """What a release without checksums wrote, if the folder's report or card shows that one did."""
    if _is_merge(folder):
        return [*MERGE_FILES, *_imported_code(folder)]
    card = _start_of(folder / CARD)
    if not re.search(r"(?m)^Exported by mediator-hf from ", card):
        return []
    stock = [name for name in MERGE_FILES if name not in ("recipe.yaml", REPORT_FILE)]
    # The card's table has a row for each adapter.
    adapters = re.findall(r"(?m)^(\w[\w.-]*) {2,}\d", card)
    return [
        *(place + name for place in ("", "base/", "router/") for name in stock),
        *(f"router/{name}" for name in _imported_code(folder / "router")),
        *(f"adapters/{adapter}/{name}" for adapter in adapters for name in ADAPTER_FILES),
        *(f"adapters/{adapter}.gguf" for adapter in adapters),
        *ENGINE_FILES,
    ]


def _was_swapped(path: Path, stored: Checksum, listed_at: float) -> bool:
    """Whether the owner's weights or licence took our file's name, as by training an export."""
    if not path.name.endswith(WEIGHT_SUFFIXES) and not matches(path.name, LICENCE_FILES):
        return False
    status = path.stat()
    # Spares hashing a large file that nobody has touched.
    if max(status.st_mtime, status.st_ctime) < listed_at:
        return False
    with suppress(OSError):
        return shard_id(path) is None and file_checksum(path) != stored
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
    """All in `folder` that mediator-hf did not write, as it is found. It never writes a link."""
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
