"""Find a checkpoint's files, in a local folder or in a Hub repository pinned to one commit."""

import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    RepoFile,
    metadata_load,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm, validate_repo_id
from transformers.utils import CHAT_TEMPLATE_DIR

from mediator_hf.notes import natural_order, one_line
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.wording import some
from mediator_hf.validation import user_path

from .problems import reading

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
SETTINGS_FILES = (
    *TOKENIZER_FILES,
    "*config.json",
    "*.index.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "merges.txt",
    "*.jinja",
    PROCESSOR_TEMPLATE_FILE,
)
# In order of preference. Each may be split into shards that NAME.index.json lists.
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LARGEST_HEAD = 1_000_000
_MOST_FOLDERS = 2000
GGUF_ADVICE = "GGUF cannot be merged; supply the safetensors checkpoint that it was made from"


@dataclass(frozen=True)
class Source:
    """This is the place of one checkpoint's files, with the `sizes` of all of them by name.

    `folder` holds the small files from the start, and the weights after `fetch_weights`.
    """

    folder: Path
    sizes: dict[str, int]
    hub_id: str | None = None
    revision: str | None = None

    @property
    def location(self) -> str:
        return self.hub_id or str(self.folder)

    @property
    def commit(self) -> tuple[str | None, str | None]:
        """Return the Hub id and revision, also for a folder of the Hub's cache.

        Such a folder is named models--OWNER--NAME/snapshots/COMMIT.
        """
        kind, *names = self.folder.parent.parent.name.split("--")
        if not self.hub_id and names and (kind, self.folder.parent.name) == ("models", "snapshots"):
            return "/".join(names), self.folder.name
        return self.hub_id, self.revision

    @property
    def adapter_bytes(self) -> int:
        return self._bytes_of(_ADAPTER_FILES)

    @property
    def has_adapter(self) -> bool:
        """Return whether there is an adapter, even one that is left beside full weights."""
        return "adapter_config.json" in self.sizes and bool(self.adapter_bytes)

    @property
    def is_adapter(self) -> bool:
        """Return whether to read this as an adapter. Full weights outrank one left beside them."""
        if "adapter_config.json" not in self.sizes:
            return False
        if "config.json" not in self.sizes:
            return True
        # trl saves a value head alone as pytorch_model.bin.
        return self._bytes_of(_MODEL_FILES) < min(self.adapter_bytes, _LARGEST_HEAD)

    def _bytes_of(self, choices: Sequence[str]) -> int:
        """Return the total size of the files that have these names, or are shards of them."""
        shapes = [re.escape(name).replace(r"\.", r"(-\d+-of-\d+)?\.") for name in choices]
        return sum(n for name, n in self.sizes.items() if re.fullmatch("|".join(shapes), name))

    def is_named(self, spec: str) -> bool:
        """Return whether a path or a Hub id names this checkpoint, at any revision."""
        return bool(named_by(spec, {"": self}))

    def json(self, name: str) -> dict[str, Any]:
        with reading(name):
            return dict(json.loads((self.folder / name).read_bytes()))

    def card(self) -> dict[str, Any]:
        """Return the README's metadata. No merge needs it, so a missing or broken one is empty."""
        with suppress(CheckpointError), reading("README.md"):
            return metadata_load(self.folder / "README.md") or {}
        return {}

    def licence(self) -> str | None:
        """Return the licence that the model card states. Several are joined by commas."""
        stated = self.card().get("license") or ""
        return (", ".join(map(str, stated)) if isinstance(stated, list) else str(stated)) or None

    def weight_files(self) -> list[str]:
        """Return the names of the files of weights, or raise an error that says what to give."""
        choices = _ADAPTER_FILES if self.is_adapter else _MODEL_FILES
        faults = []
        for name in choices:
            if name in self.sizes:
                return [name]
            if (index := f"{name}.index.json") in self.sizes:
                with reading(index):
                    shards = sorted(set(self.json(index)["weight_map"].values()))
                if not (missing := [str(shard) for shard in shards if shard not in self.sizes]):
                    return shards
                # A cache may hold the index of one format and the shards of the other.
                faults.append(f"{index} lists missing shards: {some(missing)}")
        if faults:
            raise CheckpointError(faults[0])
        if any(name.lower().endswith(".gguf") for name in self.sizes):
            raise CheckpointError(GGUF_ADVICE)
        advice = ""
        if inside := self._checkpoints_inside():
            advice = f"; give one of the checkpoints inside it, latest first: {some(inside, 8)}"
        raise CheckpointError(
            f"found no weights ({' or '.join(choices)}) in {self.location}{advice}"
        )

    def _checkpoints_inside(self) -> list[str]:
        """Return the folders, up to three deep, in which a trainer has saved a checkpoint."""
        found: list[str] = []
        for root, folders, files in itertools.islice(os.walk(self.folder), _MOST_FOLDERS):
            place = Path(root).relative_to(self.folder)
            if place.parts and any(
                file.startswith((*_MODEL_FILES, *_ADAPTER_FILES)) for file in files
            ):
                found.append(one_line(str(place), 200))
                folders.clear()
            folders[:] = [name for name in folders if len(place.parts) < 3 and name[0] != "."]
        return sorted(found, key=natural_order, reverse=True)

    def download_bytes(self) -> int:
        """Return the size of the weights that are not on this machine yet."""
        wanted = self.weight_files()
        return sum(self.sizes[name] for name in wanted if not (self.folder / name).exists())

    def fetch_weights(self) -> list[Path]:
        """Download any weights that are missing, and return the paths of all of them."""
        names = self.weight_files()
        if self.hub_id and not all((self.folder / name).exists() for name in names):
            with reading(f"the weights of {self.hub_id}"):
                snapshot_download(self.hub_id, revision=self.revision, allow_patterns=names)
        return [self.folder / name for name in names]


def named_by(spec: str, sources: Mapping[str, Source]) -> list[str]:
    """Return the keys of the `sources` that a path or a Hub id names, at any revision."""
    hub_id, path = spec.partition("@")[0].lower(), os.path.realpath(spec)
    return [
        name
        for name, source in sources.items()
        if (source.hub_id.lower() == hub_id if source.hub_id else str(source.folder) == path)
    ]


def locate(spec: str, with_code: bool = False) -> Source:
    """Find a folder, or a Hub id with an optional @revision, without fetching weights."""
    path = user_path(spec)
    if spec.lower().endswith(".gguf"):
        raise CheckpointError(GGUF_ADVICE)
    with reading(repr(spec)):
        if spec and path.is_dir():
            # Absolute, so that no library can mistake it for a Hub id.
            return Source(path.resolve(), file_sizes(path))
        if path.is_file():
            raise CheckpointError(f"{spec!r} is a file; give the folder that holds the model")
    not_found = f"neither a folder nor a repository was found at {spec!r}"
    hub_id, _, revision = spec.partition("@")
    try:
        validate_repo_id(hub_id)
    except HFValidationError:
        raise CheckpointError(not_found) from None
    if not revision and "/" in spec and path.parent.is_dir():
        raise CheckpointError(
            f"{not_found}; it was taken for a path because {path.parent}/ exists "
            f"(write {spec}@main for a Hub repository)"
        )
    with reading(repr(spec)):
        try:
            return _from_hub(hub_id, revision or None, with_code)
        except GatedRepoError:
            message = f"{hub_id} is gated; accept its terms on the Hub and run `hf auth login`"
        except RevisionNotFoundError:
            message = f"{hub_id} has no revision {revision!r}"
        except RepositoryNotFoundError:
            message = f"{not_found} (for a private repository, run `hf auth login`)"
        except LocalEntryNotFoundError:
            message = f"{not_found} (the Hub could not be reached)"
    raise CheckpointError(message)


def cached(hub_id: str, names: Sequence[str], revision: str | None = None) -> Source | None:
    """Return the cache's copy of a repository, if it has these files. The Hub is not asked."""
    paths = [try_to_load_from_cache(hub_id, name, revision=revision) for name in names]
    if not all(isinstance(path, str) for path in paths):
        return None
    folder = Path(str(paths[0])).parent
    return Source(folder, file_sizes(folder), hub_id, folder.name)


class _NoBar(tqdm):
    """This hides the progress of fetching configs, since a bar for each would bury the messages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _from_hub(hub_id: str, revision: str | None, with_code: bool) -> Source:
    """Fetch a repository's small files, and learn the sizes of the rest."""
    patterns = [*SETTINGS_FILES, "README.md", *(["*.py"] if with_code else [])]
    try:
        folder = Path(
            snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                tqdm_class=_NoBar,
            )
        )
    except LocalEntryNotFoundError:
        # from_pretrained caches only what it reads, which the client calls incomplete.
        for config in ("config.json", "adapter_config.json"):
            if source := cached(hub_id, [config], revision):
                return source
        raise
    commit = folder.name
    sizes = file_sizes(folder) if folder.is_dir() else {}
    # Offline, the cache is all there is.
    listed = {}
    with suppress(CheckpointError), reading(hub_id):
        listed = {entry.path: entry for entry in HfApi().list_repo_tree(hub_id, revision=commit)}
    sizes |= {name: entry.size for name, entry in listed.items() if isinstance(entry, RepoFile)}
    if any(name.startswith(CHAT_TEMPLATE_DIR) for name in listed):
        templates = f"{CHAT_TEMPLATE_DIR}/*.jinja"
        snapshot_download(hub_id, revision=commit, allow_patterns=templates, tqdm_class=_NoBar)
    return Source(folder, sizes, hub_id, commit)


def file_sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
