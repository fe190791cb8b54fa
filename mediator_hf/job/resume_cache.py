"""Keep each finished piece of a merge's work on disk, so that a stopped merge can resume."""

import io
import os
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
# This maps a file's path to its size and its time of modification.
Stamps = dict[Path, tuple[int, int]]

SUFFIX = ".piece"


@dataclass(frozen=True)
class ResumeCache:
    """The finished pieces of a merge's work, each in a file in `folder`.

    A piece is a result under a name, with any files that it wrote in the `output` folder.

    Results are pickled, so `folder` must be one that only this user can write to.
    """

    folder: Path
    output: Path

    def get_or_compute(
        self,
        name: str,
        work: Callable[[], Result],
        files: Callable[[], Iterable[Path]] | None = None,
    ) -> Result:
        """Return the result of `work`, which runs only if no earlier call has finished it.

        `files` lists what `work` has written into the output, so that a resumed merge keeps it.
        """
        if not self.has(name):
            self.put(name, work(), files() if files else ())
        # Read back even when fresh, so that a resumed merge computes on the very same bytes.
        result: Result = self.get(name)
        return result

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def put(self, name: str, result: object, files: Iterable[Path] = ()) -> None:
        """Store a result, after the `files` that belong to it have reached the disk."""
        if stamps := {path.relative_to(self.output): _flushed(path) for path in files}:
            self._write(f"{name}.files", stamps)
        self._write(name, result)

    def get(self, name: str) -> Any:
        return torch.load(self._path(name), "cpu", weights_only=False)

    def recover(self) -> bool:
        """Delete whatever a stopped merge left unfinished, and say if any piece remains."""
        pieces = sorted(self.folder.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)
        # A power cut can spoil the last ones, and a piece may rest on any that came before it.
        sound = next((n for n, path in enumerate(pieces) if not _is_sound(path)), len(pieces))
        kept = set(pieces[:sound])
        for record in [path for path in kept if path.name.endswith(f".files{SUFFIX}")]:
            piece = self._path(record.name.removesuffix(f".files{SUFFIX}"))
            stamps: Stamps = self.get(record.name.removesuffix(SUFFIX))
            files = {self.output / path: stamp for path, stamp in stamps.items()}
            if piece in kept and all(_stamp(path) == stamp for path, stamp in files.items()):
                kept |= files.keys()
            else:
                kept -= {record, piece}
        for path in sorted([*self.folder.rglob("*"), *self.output.rglob("*")], reverse=True):
            if not path.is_dir() and path not in kept:
                path.unlink()
            elif path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        return any(path.suffix == SUFFIX for path in kept)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    def _write(self, name: str, value: object) -> None:
        unfinished = self.folder / f"{name}.{os.getpid()}.unfinished"
        save(value, unfinished)
        unfinished.replace(self._path(name))


def save(value: object, path: Path) -> None:
    """Save through memory, as torch.save hides a full disk or an interrupt in its own error."""
    torch.save(value, buffer := io.BytesIO())
    path.write_bytes(buffer.getbuffer())


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _flushed(path: Path) -> tuple[int, int] | None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return _stamp(path)


def _is_sound(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError):
        return False
