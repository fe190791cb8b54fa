"""Write an output folder so that it appears whole or not at all.

The work waits in a hidden folder beside the output, which a stopped run may leave for the next.
"""

# Unlike pathlib, os.path answers "no" for a name that is too long or not permitted.
# ruff: noqa: PTH110, PTH112

import contextlib
import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, takewhile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import MediatorError, OutputError
from mediator_hf.validation import user_path

from .carrying import is_linked
from .checksums import Checksum, write_checksums
from .ownership import foreign_files

MARK = ".mediator-partial-"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NAMED_FILES = 3


class ResumableError(MediatorError):
    """An error that the user may overrule, so the work that came before it is kept."""


def _resolve(path: str | Path) -> Path:
    return Path(os.path.realpath(user_path(path)))


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def _check_replaceable(out: Path, overwrite: bool) -> None:
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise OutputError(f"{out} is a file; the output is a folder")
    if Path.cwd().is_relative_to(out) or os.path.ismount(out):
        raise OutputError(
            f"{out} holds the current folder or is a mount point, so it cannot be replaced; "
            "choose a new folder inside it"
        )
    with _as_output_error(out):
        foreign = [*islice(foreign_files(out), NAMED_FILES + 1)]
    if foreign:
        named = one_line(", ".join(foreign[:NAMED_FILES]))
        if len(foreign) > NAMED_FILES:
            named += " and more"
        raise OutputError(
            f"{out} already exists and holds what mediator-hf did not write ({named}), so it "
            "cannot be replaced; choose another folder, or move that away"
        )
    if not overwrite and any(out.iterdir()):
        raise OutputError(f"{out} already exists; pass --overwrite to replace it")


def _contains(folder: Path, place: Path) -> bool:
    # samefile also sees through other letter case and bind mounts.
    return any(os.path.exists(step) and folder.samefile(step) for step in (place, *place.parents))


def check_destination(out: str | Path, inputs: Iterable[str | Path], overwrite: bool) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy something."""
    out = _resolve(out)
    if os.path.isdir(out):
        for given in inputs:
            if not os.path.exists(given):
                continue
            source = Path(given).absolute()
            # An input's files may be links into the output, as in a Hub cache.
            links = [f for f in source.iterdir() if f.is_symlink()] if source.is_dir() else []
            places = [_resolve(source.parent), *map(_resolve, [source, *links])]
            if any(_contains(out, place) for place in places):
                raise OutputError(f"{out} is or contains the input {given}; choose another output")
    _check_replaceable(out, overwrite)
    parent = _nearest_existing(out.parent)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise OutputError(f"cannot create {out}: {parent} is not a writable folder")


def is_on_same_disk(folder: Path, out: str | Path) -> bool:
    return folder.stat().st_dev == _nearest_existing(_resolve(out)).stat().st_dev


def check_free_disk(out: str | Path, needed_bytes: int) -> None:
    """Refuse, before any work, an output that the disk has no room for."""
    out = _resolve(out)
    resumable = _stopped_runs(out)
    folder = _nearest_existing(out)
    # What a stopped run has left is either used or removed.
    files = (path for work in resumable for path in work.rglob("*") if path.is_file())
    free = shutil.disk_usage(folder).free + sum(path.stat().st_size for path in files)
    if free < needed_bytes:
        raise OutputError(
            f"the output needs {needed_bytes / 1e6:,.0f} MB, "
            f"but {folder} has only {free / 1e6:,.0f} MB free"
        )


def scratch_of(folder: Path) -> Path:
    """Return the folder, beside a staged one, for files that are not part of the output."""
    return folder.with_name("scratch")


def _put_back(work: Path, out: Path) -> None:
    """Restore an old output that a stopped run had moved into its work folder."""
    if (work / "old").exists() and (work / "new").exists() and not out.exists():
        (work / "old").rename(out)


def _discard(work: Path, out: Path) -> None:
    _put_back(work, out)
    # The key goes first, so that a folder that is half deleted is never resumed.
    with contextlib.suppress(OSError):
        (work / "key").unlink()
    try:
        shutil.rmtree(work, ignore_errors=True)
    except KeyboardInterrupt:
        shutil.rmtree(work, ignore_errors=True)
        raise


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _key_of(work: Path) -> str | None:
    """Return the key of a folder that can be resumed. Another user's may hold anything."""
    is_this_users = not hasattr(os, "getuid") or work.lstat().st_uid == os.getuid()
    if is_this_users and (work / "new").is_dir() and (work / "key").exists():
        return (work / "key").read_text("ascii", "replace")
    return None


def _clear_leftovers(out: Path, keeps: Callable[[Path], bool]) -> list[Path]:
    """Remove the work folders of stopped runs, and return those that `keeps` spares.

    A run holds its folder's lock while it lives, so a free lock marks a stopped run.
    """
    kept = []
    for started in out.parent.glob(f".{glob.escape(out.name)}{MARK}*/started"):
        with contextlib.suppress(Timeout, OSError):
            with FileLock(started.with_name("lock"), timeout=0):
                pass
            _put_back(started.parent, out)
            if keeps(started.parent):
                kept.append(started.parent)
            else:
                _discard(started.parent, out)
    return kept


def _stopped_runs(out: Path) -> list[Path]:
    """Return the work folders that could be resumed, and remove other leftovers."""
    return _clear_leftovers(out, lambda work: bool(_key_of(work)))


def has_stopped_run(out: str | Path) -> bool:
    return bool(_stopped_runs(_resolve(out)))


def share_weights(folder: Path) -> None:
    """Let others read the weights, since safetensors does not and a server may be another user."""
    for path in folder.rglob("*.safetensors"):
        # Some file systems have no modes.
        with contextlib.suppress(OSError):
            if not is_linked(path):
                path.chmod(folder.stat().st_mode & 0o666)


def flush(folder: Path) -> None:
    """Get the files onto the disk. Some file systems report a full disk only now."""
    for path in folder.rglob("*"):
        if path.is_file() and os.access(path, os.W_OK) and not is_linked(path):
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _is_disk_full(error: BaseException | None) -> bool:
    if error is None:
        return False
    # safetensors and tokenizers report I/O failures as text, the latter in a bare Exception.
    return (
        (isinstance(error, OSError) and error.errno in DISK_FULL)
        or any(f"(os error {code})" in str(error) for code in DISK_FULL)
        or _is_disk_full(error.__cause__)
    )


def _may_pass(error: BaseException | None) -> bool:
    """Return whether another run may succeed. Our errors recur, unless disk or memory failed."""
    if isinstance(error, ResumableError) or not isinstance(error, MediatorError):
        return True
    cause = error.__cause__
    if isinstance(cause, MediatorError):
        return _may_pass(cause)
    # torch has no class for running out of the host's memory.
    return isinstance(cause, OSError) or _is_disk_full(cause) or "allocate memory" in str(cause)


@contextlib.contextmanager
def naming_full_disk(out: Path) -> Iterator[None]:
    """Turn any library's report of a full disk into an OutputError."""
    try:
        yield
    except Exception as error:
        if _is_disk_full(error):
            raise OutputError(f"ran out of disk space while writing {out}") from error
        raise


@contextlib.contextmanager
def _as_output_error(out: Path) -> Iterator[None]:
    try:
        yield
    except MediatorError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {out}: {error.strerror or error}") from error


def _claimed(resumable: list[Path], out: Path) -> tuple[Path, BaseFileLock]:
    """Return a work folder and its lock. Another run may be the first to claim a stopped one."""
    for work in resumable:
        with contextlib.suppress(Timeout):
            return work, FileLock(work / "lock", timeout=0).acquire().lock
    work = Path(tempfile.mkdtemp(prefix=f".{out.name}{MARK}", dir=out.parent))
    return work, FileLock(work / "lock").acquire().lock


@contextlib.contextmanager
def staged(
    out: str | Path,
    overwrite: bool = False,
    key: str | None = None,
    known: Callable[[Path], Mapping[str, Checksum]] | None = None,
) -> Iterator[Path]:
    """Yield a folder beside `out` that takes its place when the block succeeds.

    Its files are then listed with their checksums, which also tells a later run that they are ours.
    It starts empty, unless a run with the same `key` was stopped or crashed. It is then as that
    run left it, and so is its scratch folder. `known` gives the checksums that need no hashing.
    """
    out = _resolve(out)

    def leave(_: object, error: BaseException | None, __: object) -> None:
        stopped = _may_pass(error) and _key_of(work)
        if error is None or not (stopped and any((work / "scratch").iterdir())):
            return _discard(work, out)
        _put_back(work, out)
        return error.add_note(f"Its work so far is in {work}. Run it again to resume.")

    with contextlib.ExitStack() as cleanup:
        with _as_output_error(out):
            resumable = _clear_leftovers(out, lambda work: bool(key) and _key_of(work) == key)
            _check_replaceable(out, overwrite)
            new_parents = [*takewhile(lambda parent: not parent.exists(), out.parents)]
            cleanup.callback(_remove_if_empty, new_parents)
            out.parent.mkdir(parents=True, exist_ok=True)
            work, lock = _claimed(resumable, out)
            cleanup.push(leave)
            cleanup.callback(lock.release)
            (work / "started").touch()
            for folder in ("new", "scratch"):
                (work / folder).mkdir(exist_ok=True)
            if key and _key_of(work) != key:
                (work / "key").write_text(key, "ascii")
        with naming_full_disk(out):
            yield work / "new"
        with _as_output_error(out), naming_full_disk(out):
            share_weights(work / "new")
            files = (path for path in (work / "new").rglob("*") if path.is_file())
            names = {file.relative_to(work / "new").as_posix() for file in files}
            kept = known(work / "new") if known else {}
            write_checksums(work / "new", names - kept.keys(), kept)
            flush(work / "new")
            _check_replaceable(out, overwrite)
            if out.exists():
                out.rename(work / "old")
            (work / "new").rename(out)
