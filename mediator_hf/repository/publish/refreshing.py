"""refresh(): replaces the code that a merged repository ships with this release's."""

import tempfile
from contextlib import suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from transformers.dynamic_module_utils import get_relative_import_files

from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.ownership import retired_code
from mediator_hf.repository.storage.verification import stored_checksums
from mediator_hf.runtime import modeling_mediator
from mediator_hf.runtime.checksums import CHECKSUMS, checksums_file, content_checksum
from mediator_hf.runtime.errors import OutputError

from .hub import check_login, hub_errors, retrying

ENTRY = Path(modeling_mediator.__file__)


def _shipped_code(folder: Path) -> dict[str, bytes]:
    """The model's file and all that it imports."""
    entry = folder / ENTRY.name
    files = [entry, *map(Path, get_relative_import_files(entry))]
    return {file.name: file.read_bytes() for file in files}


def refresh(model: str | Path) -> list[str]:
    """Update a folder or a Hub repository's branch in place, and return the files that changed."""
    merged = MergedRepository(model, with_code=True)
    merged.config()  # refuses a format that is newer than this code
    folder, code = merged.source.folder, _shipped_code(ENTRY.parent)
    new = {
        name: content
        for name, content in code.items()
        if not (folder / name).is_file() or (folder / name).read_bytes() != content
    }
    earlier = retired_code(merged.source.sizes)
    # Damaged code cannot say what it imports.
    with suppress(OSError, UnicodeError):
        earlier.update(_shipped_code(folder))
    unused = sorted(earlier - code.keys())
    changed = sorted([*new, *unused])
    # The other files keep their hashes, so that any damage to them still shows.
    if stored := stored_checksums(merged):
        checksums = {name: own for name, own in stored.items() if name not in unused}
        checksums |= {name: content_checksum(content) for name, content in code.items()}
        new |= {CHECKSUMS: checksums_file(checksums)} if checksums != stored else {}
    if (new or unused) and merged.source.hub_id:
        _commit(merged, merged.source.hub_id, new, unused)
    elif new or unused:
        _replace(folder, new, unused)
    return changed


def _commit(
    merged: MergedRepository, repo_id: str, new: dict[str, bytes], unused: list[str]
) -> None:
    check_login(repo_id)

    def attempt() -> None:
        additions = [CommitOperationAdd(name, content) for name, content in new.items()]
        HfApi().create_commit(
            repo_id,
            [*additions, *map(CommitOperationDelete, unused)],
            commit_message="Refresh the model's code",
            revision=merged.name.partition("@")[2] or None,
            parent_commit=merged.source.revision,
        )

    with hub_errors(f"update {repo_id}"):
        retrying(attempt)


def _replace(folder: Path, new: dict[str, bytes], unused: list[str]) -> None:
    """Write everything before renaming anything, so that a full disk changes nothing."""
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            for name, content in new.items():
                Path(scratch, name).write_bytes(content)
            for name in new:
                Path(scratch, name).replace(folder / name)
        for name in unused:
            (folder / name).unlink()
    except OSError as error:
        raise OutputError(f"cannot update {folder}: {error.strerror}") from error
