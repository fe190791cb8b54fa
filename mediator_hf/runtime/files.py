"""Name, read and write the files of a merged repository.

Every weight file holds an id in its metadata, which config.json also has, so files of two merges
cannot be mixed. The id is a hash of the file's tensors.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .errors import RepositoryError
from .router_files import ROUTER_PAGES, ROUTER_SHARD, router_files

# The centre is a checkpoint that transformers loads: one file, or shards with an index.
WEIGHTS = "model.safetensors"
SHARDS = "model-?????-of-?????.safetensors"
INDEX = "model.safetensors.index.json"
EXPERT_SHARD = "expert-{}.safetensors"
WEIGHT_FILES = (
    WEIGHTS,
    SHARDS,
    INDEX,
    EXPERT_SHARD.format("[0-9a-f]" * 16),
    ROUTER_SHARD,
    ROUTER_PAGES,
)
ID_KEY = "shard_id"
# The id of an expert that has no deltas, which is the hash of nothing.
NO_DELTAS = "e3b0c44298fc1c14"

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
CHECKSUMS = "checksums.json"
# The Python file that config.json names. It imports all the others.
ENTRY = "auto_classes.py"

CARD = "README.md"
REPORT = "report.json"
PICTURES = ("conflict.png", "bytes.png", "mixes.png")
DESCRIPTION_FILES = (CARD, "recipe.yaml", REPORT, *PICTURES, "expert_chat_templates.json")
# Every copy of the weights takes these along, an export too.
TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization*.py",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
)
LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "COPYING*")
SIDE_FILES = (*DESCRIPTION_FILES, *TOKENIZER_FILES, *LICENCE_FILES)


def find_files(patterns: Iterable[str], folder: Path) -> list[str]:
    """Return the sorted paths, from `folder`, of its files that match one of the glob patterns."""
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return sorted({path.relative_to(folder).as_posix() for path in paths})


def copy_files(
    patterns: Iterable[str], source: Path, target: Path, overwrite: bool = True
) -> list[str]:
    """Copy the files that match from one folder to another, and return their names."""
    names = find_files(patterns, source)
    for name in names:
        path, copy = source / name, target / name
        if not copy.exists() or (overwrite and not copy.samefile(path)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    return names


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file that must be there. transformers would do without some."""
    if not path.is_file():
        raise RepositoryError(f"The repository is damaged: {path.name} is missing.")
    try:
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RepositoryError(f"The repository is damaged: {path.name}: {error}") from error
    if not isinstance(contents, dict):
        raise RepositoryError(f"The repository is damaged: {path.name} holds no JSON object.")
    return contents


def expert_and_router_files(config: Any) -> dict[str, str | None]:
    """Return the name of each weight file besides the centre's, with its expert's id.

    Experts with equal deltas share a file, and one with no deltas has none.
    """
    ids = (e.id for e in config.experts if any(e.deltas) or e.id != NO_DELTAS)
    files: dict[str, str | None] = {EXPERT_SHARD.format(expert_id): expert_id for expert_id in ids}
    return files | dict.fromkeys(router_files(config.router))


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


class ContentHash:
    """Works out the `id` of a file from its tensors, which must come in the order of their keys."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()

    def add(self, key: str, tensor: Tensor) -> None:
        self._digest.update(f"{key} {list(tensor.shape)}\n".encode())
        self._digest.update(tensor_bytes(tensor))

    @property
    def id(self) -> str:
        return self._digest.hexdigest()[:16]


def content_id(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Return the id of a file that holds `tensors`, which must come in the order of their keys."""
    content = ContentHash()
    for key, tensor in tensors:
        content.add(key, tensor)
    return content.id


def shard_metadata(path: Path) -> dict[str, str]:
    """Return a weight file's metadata. This fails unless the file has the length that it states."""
    if not path.is_file():
        raise RepositoryError(f"The repository is damaged: {path.name} is missing.")
    try:
        with safe_open(path, "pt") as shard:
            return shard.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise RepositoryError(f"{path.name} is truncated or damaged: {error}") from error


def check_shard_ids(files: Mapping[Path, str | None], shard_ids: Iterable[str]) -> None:
    """Refuse a weight file that is missing, truncated or from another merge.

    `files` gives the id that each must hold, or None if it may hold any of `shard_ids`.
    """
    found = {path: shard_metadata(path).get(ID_KEY) for path in files}
    # With no id at all, the weights are of format 1, or another tool has saved them all again.
    if not any(found.values()):
        return
    # A file with a wrong id is more surely the stranger than one with none.
    for path in sorted(files, key=lambda path: found[path] is None):
        if found[path] not in ([files[path]] if files[path] else shard_ids):
            raise RepositoryError(
                f"The repository is damaged: {path.name} and config.json are from different "
                "merges. Copy or download all of one merge into an empty folder."
            )
