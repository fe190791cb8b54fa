"""Replace the code that a merged repository ships with this release's."""

import copy
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from mediator_hf.repository.code import (
    earlier_code_in,
    is_model_code,
    save_config_and_code,
    shipped_code,
)
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.checksums import Checksum, checksums_file, file_checksum
from mediator_hf.repository.storage.ownership import MERGE_FILES, matches
from mediator_hf.repository.storage.staging import naming_full_disk, share_weights
from mediator_hf.repository.storage.tensors import StoredWeights
from mediator_hf.repository.storage.verification import check_intact, stored_checksums
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION
from mediator_hf.runtime.errors import OutputError
from mediator_hf.runtime.files import CHECKSUMS, CONFIG, WEIGHT_FILES

from .hub import check_login, hub_errors, retrying


def refresh(model: str | Path) -> list[str]:
    """Update a folder or a Hub repository's branch in place, and return the files that changed.

    The code reads only the current format, so an earlier one's config and weights are migrated.
    """
    merged = MergedRepository(model, with_code=True)
    code = shipped_code(merged.config())
    folder, hub_id = merged.source.folder, merged.source.hub_id
    checksums = stored_checksums(merged)
    replaced = earlier_code_in(folder, checksums)
    for name in sorted(code.keys() - replaced):
        if merged.has(name) and (folder / name).read_bytes() != code[name]:
            raise OutputError(
                f"{merged.name} has a {name} that its code does not import, and the new code "
                "needs that name; move it away"
            )
    if hub_id:
        check_login(hub_id)
    # All is written before anything is renamed, so that a full disk changes nothing.
    try:
        with (
            naming_full_disk(folder),
            tempfile.TemporaryDirectory(prefix=".", dir=None if hub_id else folder) as temporary,
        ):
            scratch = Path(temporary)
            if merged.stored_format < FORMAT_VERSION:
                replaced |= {name for name in merged.source.sizes if matches(name, WEIGHT_FILES)}
                checksums = _migrate(merged, scratch, checksums)
            for name, content in code.items():
                (scratch / name).write_bytes(content)
            new, unused = _differences(folder, scratch, replaced, checksums)
            if hub_id and (new or unused):
                _commit(merged, hub_id, new, unused)
            elif not hub_id:
                _replace(folder, new, unused)
    except OSError as error:
        if error.strerror is None:
            raise
        raise OutputError(f"cannot update {folder}: {error.strerror}") from error
    return sorted({*(path.name for path in new), *unused} - {CHECKSUMS})


def _migrate(
    merged: MergedRepository, scratch: Path, checksums: dict[str, Checksum]
) -> dict[str, Checksum]:
    """Write the config and weights in the current format. Return the other files' checksums."""
    check_intact(merged)
    weights = StoredWeights(merged)
    config = copy.deepcopy(weights.config)
    weights.copy_to(scratch, config, config.expert_names, with_router=True)
    share_weights(scratch)
    save_config_and_code(config, scratch)
    if checksums:
        return checksums
    # Format 1 has none, so it starts from its files as they are now.
    merged.fetch(MERGE_FILES)
    folder = merged.source.folder
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    listed = [n for n in names if matches(n, MERGE_FILES) and not matches(n, WEIGHT_FILES)]
    return {name: file_checksum(folder / name) for name in listed}


def _differences(
    folder: Path, scratch: Path, replaced: set[str], checksums: dict[str, Checksum]
) -> tuple[list[Path], list[str]]:
    """Return the files of `scratch` that `folder` needs, and the `replaced` ones that must go."""
    fresh = {path.name: file_checksum(path) for path in sorted(scratch.iterdir())}
    unused = sorted(replaced - fresh.keys())
    if checksums:
        # The other files keep their hashes, so that any damage to them still shows.
        gone = {*unused, *filter(is_model_code, checksums)}
        kept = {name: checksum for name, checksum in checksums.items() if name not in gone}
        (scratch / CHECKSUMS).write_bytes(checksums_file(kept | fresh))
        fresh[CHECKSUMS] = file_checksum(scratch / CHECKSUMS)
    new = [
        scratch / name
        for name, checksum in fresh.items()
        if not (folder / name).is_file() or file_checksum(folder / name) != checksum
    ]
    return new, unused


def _commit(merged: MergedRepository, repo_id: str, new: list[Path], unused: list[str]) -> None:
    def attempt() -> None:
        additions = [CommitOperationAdd(path.name, path) for path in new]
        HfApi().create_commit(
            repo_id,
            [*additions, *map(CommitOperationDelete, unused)],
            commit_message="Refresh the model's code",
            revision=merged.name.partition("@")[2] or None,
            parent_commit=merged.source.revision,
        )

    with hub_errors(f"update {repo_id}"):
        retrying(attempt)


def _replace(folder: Path, new: list[Path], unused: list[str]) -> None:
    # The config names the other files, so it follows them.
    for path in sorted(new, key=lambda path: path.name in (CONFIG, CHECKSUMS)):
        path.replace(folder / path.name)
    for name in unused:
        (folder / name).unlink()
