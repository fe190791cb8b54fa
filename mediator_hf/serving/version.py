"""Hold one version of a merge, with all that the server needs to answer from it."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mediator_hf.exporting.manifest import MANIFEST_FILE
from mediator_hf.repository.storage.checksums import file_checksum
from mediator_hf.repository.storage.shards import shard_id
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import (
    CHECKSUMS,
    CONFIG,
    EXPERT_SHARD,
    GENERATION_CONFIG,
    REPORT,
    TOKENIZER_FILES,
    find_files,
    read_json,
)

from .allowed import Allowed

if TYPE_CHECKING:
    from mediator_hf.runtime.paging import PagedExperts

    from .engines.engine import Engine
    from .preparation import Preparer

# A body may have so many bytes for each token of the context, or the minimum if that is more.
BODY_BYTES_PER_TOKEN, MIN_BODY_BYTES = 16, 2**20


def content_hash(path: Path) -> str:
    """Return a hash of a file. A weight file that holds the hash of its tensors is not read."""
    stored = shard_id(path) if path.suffix == ".safetensors" else None
    return stored or file_checksum(path)["sha256"]


def fingerprint(folder: Path) -> str:
    """Return a name for the content of a merge or an export, which any copy of it shares.

    Of a merge, only the files that can change an answer count. The experts' need not be there,
    since config.json has their hashes.
    """
    patterns = [CONFIG, GENERATION_CONFIG, "*.safetensors", *TOKENIZER_FILES]
    if (folder / MANIFEST_FILE).exists():
        patterns = [MANIFEST_FILE, CHECKSUMS]
    names = find_files(patterns, folder)
    experts = {*fnmatch.filter(names, EXPERT_SHARD.format("*"))}
    hashes = {name: content_hash(folder / name) for name in names if name not in experts}
    return f"fp_{sha256(json.dumps(hashes).encode()).hexdigest()[:12]}"


class Served(NamedTuple):
    """The version that is being served, as one caller may see it.

    Attributes:
        report: The contents of report.json, if the folder had one when it was loaded.
        experts: The experts that the caller may use.
        topics: The tuned topics that the caller may use.
        is_limited: True if the merge has other experts too. `config` and `report` name them all.
    """

    name: str
    fingerprint: str
    config: MediatorConfig
    report: dict[str, Any] | None
    experts: list[str]
    topics: list[str]
    is_limited: bool
    has_chat_template: bool


class Version:
    """The merge or export that was in `folder`, with its `preparer` and its `engine`.

    All is read at once, since a newer version may take the folder's place.

    Attributes:
        centre: Two versions have the same centre if this is equal.
        paged_experts: The model's experts, if this process loads them as requests need them.
        resources: What is released when the version is closed, after its engine.
    """

    def __init__(
        self, folder: Path, preparer: Preparer, engine: Engine, centre: object = None
    ) -> None:
        self.folder, self.preparer, self.engine, self.centre = folder, preparer, engine, centre
        self.max_body_bytes = max(MIN_BODY_BYTES, BODY_BYTES_PER_TOKEN * preparer.context)
        self.resources = ExitStack()
        self.paged_experts: PagedExperts | None = None
        self.fingerprint, self.created = fingerprint(folder), int(folder.stat().st_mtime)
        self.report: dict[str, Any] | None = None
        with suppress(RepositoryError):
            self.report = read_json(folder / REPORT)

    @property
    def about(self) -> dict[str, Any]:
        """The fields by which a reply names this version."""
        return {"model": self.preparer.name, "system_fingerprint": self.fingerprint}

    def close(self) -> None:
        """Stop the engine, and let go of the weights even if something still holds the version."""
        with self.resources:
            self.engine.close()
        del self.engine, self.preparer
        self.paged_experts = None

    def served(self, key_experts: Collection[str] | None) -> Served:
        """Describe the version to a key that may use these experts, or all if None."""
        name, config = self.preparer.name, self.preparer.config
        allowed = Allowed(config, key_experts)
        visible = allowed.experts, allowed.topics, allowed.is_limited
        can_chat = bool(self.preparer.tokenizer.chat_template)
        return Served(name, self.fingerprint, config, self.report, *visible, can_chat)
