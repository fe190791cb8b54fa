"""Replace the code that a merged repository ships with this release's."""

import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from mediator_hf.repository.code import (
    earlier_code_in,
    is_model_code,
    save_config_and_code,
    shipped_code,
)
from mediator_hf.repository.damage import READY, REFRESH_FOLDER
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.checksums import Checksum, checksums_file, file_checksum
from mediator_hf.repository.storage.ownership import MERGE_FILES, matches
from mediator_hf.repository.storage.staging import flush, naming_full_disk, share_weights
from mediator_hf.repository.storage.tensors import StoredWeights
from mediator_hf.repository.storage.verification import check_intact, stored_checksums
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION
from mediator_hf.runtime.errors import OutputError
from mediator_hf.runtime.files import CHECKSUMS, WEIGHT_FILES
from mediator_hf.validation import user_path

from .hub import check_login, hub_errors, retrying


def refresh(model: str | Path) -> list[str]:
    """Update a folder or a Hub repository's branch in place, and return the files that changed.

    The code reads only the current format, so an earlier one's config and weights are migrated.
    A folder's refresh that was stopped is finished first.
    """
    changed: set[str] = set()
    if os.path.isdir(user_path(model) / READY):  # noqa: PTH112 - pathlib raises for a long name
        with _working_in(user_path(model)):
            changed |= _move_into_place(user_path(model))
    merged = MergedRepository(model, with_code=True)
    code = shipped_code(merged.config())
    folder = merged.source.folder
    if hub_id := merged.source.hub_id:
        check_login(hub_id)
        with _naming_failure(folder), tempfile.TemporaryDirectory() as scratch:
            new, unused = _prepare(merged, code, Path(scratch))
            if new or unused:
                _commit(merged, hub_id, new, unused)
        changed |= {*(path.name for path in new), *unused}
    else:
        with _working_in(folder) as work:
            _prepare_moves(merged, code, work / "plan")
            # From here on the work is kept, whatever stops it, since the old files are given up.
            (work / "plan").rename(folder / READY)
            changed |= _move_into_place(folder)
    return sorted(changed - {CHECKSUMS})


@contextmanager
def _naming_failure(folder: Path) -> Iterator[None]:
    try:
        with naming_full_disk(folder):
            yield
    except Timeout:
        raise OutputError(f"another process is refreshing {folder}") from None
    except OSError as error:
        if error.strerror is None:
            raise
        raise OutputError(f"cannot update {folder}: {error.strerror}") from error


@contextmanager
def _working_in(folder: Path) -> Iterator[Path]:
    """Yield a locked work folder inside `folder`. It stays only if it holds moves to finish."""
    work = folder / REFRESH_FOLDER
    with _naming_failure(folder):
        # A downloaded folder could point these anywhere.
        if work.is_symlink() or any(path.is_symlink() for path in work.rglob("*")):
            raise OutputError(f"{work} holds a link, so mediator-hf did not write it; remove it")
        work.mkdir(exist_ok=True)
        lock = FileLock(work / "lock", timeout=0).acquire().lock
        try:
            shutil.rmtree(work / "plan", ignore_errors=True)
            yield work
        finally:
            lock.release()
            if not (folder / READY).exists():
                shutil.rmtree(work, ignore_errors=True)


def _prepare(
    merged: MergedRepository, code: dict[str, bytes], scratch: Path
) -> tuple[list[Path], list[str]]:
    """Write the new files into `scratch`. Return those that differ, and the names that must go."""
    folder, checksums = merged.source.folder, stored_checksums(merged)
    replaced = earlier_code_in(folder, checksums)
    for name in sorted(code.keys() - replaced):
        if merged.has(name) and (folder / name).read_bytes() != code[name]:
            raise OutputError(
                f"{merged.name} has a {name} that its code does not import, and the new code "
                "needs that name; move it away"
            )
    if merged.stored_format < FORMAT_VERSION:
        replaced |= {name for name in merged.source.sizes if matches(name, WEIGHT_FILES)}
        checksums = _migrate(merged, scratch, checksums)
    for name, content in code.items():
        (scratch / name).write_bytes(content)
    return _differences(folder, scratch, replaced, checksums)


def _prepare_moves(merged: MergedRepository, code: dict[str, bytes], plan: Path) -> None:
    """Put the files to move in under `plan`/new, and an empty one for each to delete under old."""
    for part in ("new", "old"):
        (plan / part).mkdir(parents=True)
    new, unused = _prepare(merged, code, plan / "new")
    for path in {*(plan / "new").iterdir()} - {*new}:
        path.unlink()
    for name in unused:
        (plan / "old" / name).touch()
    flush(plan)


def _move_into_place(folder: Path) -> set[str]:
    """Carry out what is left of a plan that is ready, and return the names that it changed."""
    new, old = (sorted((folder / READY).glob(f"{part}/*")) for part in ("new", "old"))
    for path in new:
        path.replace(folder / path.name)
    for path in old:
        (folder / path.name).unlink(missing_ok=True)
    shutil.rmtree(folder / READY)
    return {path.name for path in (*new, *old)}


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
