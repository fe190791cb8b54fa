"""Know a model's files by their contents, and notice when one changes while it is in use."""

import fnmatch
import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import xxhash
from transformers.utils import CHAT_TEMPLATE_DIR

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import CheckpointError

from .problems import reading
from .sources import SETTINGS_FILES, Source, file_sizes

Result = TypeVar("Result")
Stamp = tuple[int, int, int, int]

# These shape a result too, but are read only once, so a later change does no harm.
_READ_ONCE = re.compile(r"readme|licen[cs]e|notice|use_policy|copying|\.py$", re.IGNORECASE)


class ChangedInputError(CheckpointError):
    """A model's file has other contents than when it was first read."""


def _stamp(path: Path) -> Stamp:
    """Return what changes whenever a file does, and is quicker to read than its contents.

    A program can put back a file's time of modification, but not that of its last change.
    """
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _settings_files(source: Source) -> set[str]:
    named = {name for pattern in SETTINGS_FILES for name in fnmatch.filter(source.sizes, pattern)}
    templates = (source.folder / CHAT_TEMPLATE_DIR).glob("*.jinja")
    return named | {f"{CHAT_TEMPLATE_DIR}/{path.name}" for path in templates}


def tokenizer_digest(source: Source) -> str:
    """Return a text that is the same for two inputs only if their tokenizers' files are."""
    code = (path.name for path in source.folder.glob("*.py"))
    names = {*_settings_files(source), *code} - {"adapter_config.json", "generation_config.json"}
    with reading("the tokenizer"):
        return ascii([(name, _digest(source.folder / name)) for name in sorted(names)])


class WatchedFiles:
    """This remembers a local model's settings from the start, and its weights from first use.

    A commit on the Hub cannot change, so its files are not watched.
    """

    def __init__(self, owner: str, source: Source) -> None:
        self.owner, self.source = owner, source
        self._digests: dict[str, str] = {}
        self._stamps: dict[str, Stamp] = {}
        self._weights: list[str] = []
        self._settings = set() if source.hub_id else _settings_files(source)
        self._remember([*self._settings, *filter(_READ_ONCE.search, source.sizes)])

    def weights(self, unread: Collection[str] = ()) -> list[Path]:
        """Fetch the weights, and watch the contents of all but the `unread` from now on."""
        paths = self.source.fetch_weights()
        self._weights = [path.name for path in paths]
        self._remember(name for name in self._weights if name not in unread)
        return paths

    def identity(self) -> str:
        """Return a text that changes with the model's contents, and not with its place or times."""
        if self.source.hub_id:
            return f"{self.source.hub_id}@{self.source.revision}"
        if not self._weights:
            self.weights()
        return xxhash.xxh3_128_hexdigest(ascii(sorted(self._digests.items())).encode())

    def read(self, path: Path, read: Callable[[], Result]) -> Result:
        """Return the result of `read`, or raise an error if the file of weights has changed."""
        if self.source.hub_id:
            return read()
        while True:
            stamp = self._stamps[path.name]
            try:
                result = read()
            except Exception:
                if _stamp(path) == stamp:
                    raise
            else:
                if _stamp(path) == stamp:
                    return result
            # If it was only touched, or copied over itself, it can be read again.
            self._compare(path.name)

    def check(self) -> None:
        """Raise an error if the model is no longer what it was. This reads all of its files."""
        if self.source.hub_id:
            return
        with reading(f"the files of {self.owner}"):
            now = replace(self.source, sizes=file_sizes(self.source.folder))
            if added_or_gone := self._settings ^ _settings_files(now):
                raise self._changed(min(added_or_gone))
            for name in [*sorted(self._settings), *self._weights]:
                if not (now.folder / name).exists():
                    raise self._changed(name)
                if name in self._digests:
                    self._compare(name)
            if self._weights and now.weight_files() != self._weights:
                raise self._changed(now.weight_files()[0])

    def _remember(self, names: Iterable[str]) -> None:
        if self.source.hub_id:
            return
        for name in names:
            if name not in self._digests:
                with reading(name):
                    self._stamps[name] = _stamp(self.source.folder / name)
                    self._digests[name] = _digest(self.source.folder / name)

    def _compare(self, name: str) -> None:
        """Raise an error if a file's contents have changed, and otherwise renew its stamp."""
        stamp = _stamp(self.source.folder / name)
        if _digest(self.source.folder / name) != self._digests[name]:
            raise self._changed(name)
        self._stamps[name] = stamp

    def _changed(self, name: str) -> ChangedInputError:
        return ChangedInputError(
            f"{self.owner}: {one_line(name, 200)} changed while it was in use. Wait until nothing "
            "writes to its folder, or give a copy of it, and run this again"
        )


@contextmanager
def unchanged(models: Iterable[WatchedFiles]) -> Iterator[None]:
    """Fail after the block if a model has changed. A change also explains the block's own error."""
    try:
        yield
    except ChangedInputError:
        raise
    except Exception as error:
        for files in models:
            try:
                files.check()
            except ChangedInputError as change:
                raise change from error
            except CheckpointError:
                continue  # A folder that is gone for now is the block's to report.
        raise
    for files in models:
        files.check()
