"""Check a repository's files against its checksums, its index and its shards' ids."""

import logging
from collections.abc import Collection, Iterable

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import TOKENIZER_FILES as VOCABULARY_FILES
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.notes import one_line
from mediator_hf.repository.chat_templates import TEMPLATES_FILE
from mediator_hf.repository.reader import MergedRepository, as_repository_error
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import (
    CARD,
    CHECKSUMS,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    SHARDS,
    TOKENIZER_FILES,
    WEIGHTS,
    check_shard_ids,
)
from mediator_hf.runtime.wording import some

from .checksums import Checksum, file_checksum, read_checksums
from .ownership import WEIGHT_SUFFIXES, matches
from .shards import hashed_id, shard_id

# The model answers otherwise, or not at all, without one of these.
NEEDED_FILES = ("*.safetensors", INDEX, GENERATION_CONFIG, TEMPLATES_FILE, *TOKENIZER_FILES)
# The verbs write these afresh, so a change to one goes no further.
REWRITTEN_FILES = (CARD, "*.py", "*.png", INDEX)
# transformers reads these if they are there.
READ_ON_LOADING = ("adapter_*", *TOKENIZER_FILES)
REMEDY = "Copy or download it again."

logger = logging.getLogger(__name__)


def stored_checksums(merged: MergedRepository) -> dict[str, Checksum]:
    if merged.has(CHECKSUMS):
        merged.fetch([CHECKSUMS])
    return read_checksums(merged.source.folder)


def _listed(names: Iterable[str]) -> str:
    return one_line(some(sorted(names)))


def _refuse_missing(merged: MergedRepository, names: Iterable[str]) -> None:
    if missing := _listed(names):
        raise RepositoryError(f"{merged.name} is incomplete: it lacks {missing}. {REMEDY}")


def check_present(merged: MergedRepository, unread: Collection[str] = ()) -> None:
    """Refuse a merge that lacks a file which it needs to run. No weights are read.

    Here and below, no file in `unread` is hashed. An expert's is not even downloaded or opened, and
    may be missing.
    """
    source = merged.source
    if source.hub_id and not any(name.endswith(WEIGHT_SUFFIXES) for name in source.sizes):
        # Offline, only the files in the cache are known.
        return
    listed = [name for name in stored_checksums(merged) if "/" not in name and name not in unread]
    _refuse_missing(merged, (n for n in listed if matches(n, NEEDED_FILES) and not merged.has(n)))
    if any(".safetensors" in name for name in source.sizes):
        needed = [GENERATION_CONFIG, "tokenizer_config.json"]
        if not merged.has(WEIGHTS):
            needed.append(
                INDEX if any(matches(name, [SHARDS, INDEX]) for name in source.sizes) else WEIGHTS
            )
        needed += merged.source.expert_and_router_files.keys() - unread
        if not any(matches(name, VOCABULARY_FILES) for name in source.sizes):
            needed.append("tokenizer.json")
        _refuse_missing(merged, (name for name in needed if not merged.has(name)))
        source.centre_files()


def _check_shards(
    merged: MergedRepository, checksums: dict[str, Checksum], unread: Collection[str]
) -> None:
    """Check what needs no hashes: that the weight files are whole, and belong together."""
    shards = merged.fetch_weights(unread)
    if checksums and (added := _listed({shard.name for shard in shards} - checksums.keys())):
        raise RepositoryError(f"{merged.name} holds weights that it was not written with: {added}.")
    config, expert_ids = merged.json(CONFIG), merged.source.expert_and_router_files
    # A stock config has no place for the ids.
    if "auto_map" in config:
        files = {shard: expert_ids.get(shard.name) for shard in shards}
        check_shard_ids(files, config.get("shard_ids") or ())
    with as_repository_error():
        keys = TensorFiles([shard for shard in shards if shard.name not in expert_ids]).headers
    if not merged.has(WEIGHTS) and merged.has(INDEX):
        _refuse_missing(merged, merged.json(INDEX)["weight_map"].keys() - keys)


def _check_without_checksums(merged: MergedRepository, unread: Collection[str]) -> None:
    """Refuse a merge that has lost its checksums, and hash the weights of one that had none."""
    if not merged.is_routed:
        if merged.json(CONFIG).get("shard_ids"):
            _refuse_missing(merged, [CHECKSUMS])
    elif merged.config().has_checksums:
        _refuse_missing(merged, [CHECKSUMS])
    elif merged.stored_format == FORMAT_VERSION:
        shards = merged.fetch_weights(unread)
        if damaged := _listed(path.name for path in shards if hashed_id(path) != shard_id(path)):
            raise RepositoryError(
                f"{merged.name} is damaged: the hash of {damaged} is not its id. {REMEDY}"
            )


def _compare(
    merged: MergedRepository, checksums: dict[str, Checksum]
) -> tuple[list[str], list[str]]:
    """Return the files that are missing and those that were edited. Damage is an error."""
    folder = merged.source.folder
    missing, edited, damaged = list[str](), list[str](), list[str]()
    if checksums:
        merged.fetch([*checksums])
    for name, stored in checksums.items():
        if not (folder / name).is_file():
            missing.append(name)
            continue
        with reading(name, RepositoryError):
            found = file_checksum(folder / name)
        if found["sha256"] != stored["sha256"]:
            # Saving a tokenizer again may add its padding, but nobody edits a vocabulary in place.
            in_place = matches(name, VOCABULARY_FILES) and found["bytes"] == stored["bytes"]
            (damaged if in_place or name.endswith(WEIGHT_SUFFIXES) else edited).append(name)
    if damaged:
        raise RepositoryError(
            f"{merged.name} is damaged: the hash of {_listed(damaged)} is not the one in "
            f"{CHECKSUMS}. {REMEDY}"
        )
    return missing, edited


def _without(checksums: dict[str, Checksum], names: Iterable[str]) -> dict[str, Checksum]:
    return {name: checksums[name] for name in sorted(checksums.keys() - names)}


def check_intact(merged: MergedRepository, unread: Collection[str] = ()) -> None:
    """Refuse to write from a damaged merge, since new checksums would hide that. Edits are fine."""
    check_present(merged, unread)
    checksums = stored_checksums(merged)
    missing, edited = _compare(merged, _without(checksums, unread))
    _refuse_missing(merged, (name for name in missing if matches(name, NEEDED_FILES)))
    _check_shards(merged, checksums, unread)
    if changed := _listed(n for n in [*missing, *edited] if not matches(n, REWRITTEN_FILES)):
        logger.warning("Using %s as it is now, with its changes to %s.", merged.name, changed)


def verify(merged: MergedRepository, unread: Collection[str] = ()) -> int:
    """Refuse any change to a merge or an export. Return the number of files that have a hash."""
    checksums = stored_checksums(merged)
    missing, edited = _compare(merged, hashed := _without(checksums, unread))
    _refuse_missing(merged, missing)
    if merged.has("config.json") or not checksums:
        check_present(merged, unread)
        _check_shards(merged, checksums, unread)
    if not checksums:
        _check_without_checksums(merged, unread)
    unlisted = (name for name in merged.source.sizes if checksums and name not in checksums)
    if added := _listed(name for name in unlisted if matches(name, READ_ON_LOADING)):
        raise RepositoryError(f"{merged.name} has gained {added}, which changes how it loads.")
    if edited:
        raise RepositoryError(
            f"{merged.name} has changes to {_listed(edited)} since it was written. Its weights "
            "are intact. If you made those changes, nothing is wrong."
        )
    return len(hashed)


def verdict(hashed: int) -> str:
    """Return what to tell the user after verify() has compared `hashed` files."""
    if hashed:
        return f"All {hashed} files match their hashes."
    return (
        f"It has no {CHECKSUMS}, which neither the first release nor a repository's own code "
        "writes. Its weight files are whole, and match any ids that they hold. The rest cannot "
        "be verified."
    )
