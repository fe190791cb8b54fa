"""Find the version that is in a folder or on the Hub, and load it unless it is damaged."""

from contextlib import suppress
from pathlib import Path

from mediator_hf.exporting.manifest import MANIFEST_FILE
from mediator_hf.exporting.vllm_format import OPTIONS_FILE
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.checksums import file_checksum, read_checksums
from mediator_hf.repository.storage.verification import check_intact, stored_checksums, verify
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.files import CHECKSUMS, REPORT, TOKENIZER_FILES, expert_and_router_files

from .api.errors import field_error
from .version import Version, fingerprint


class Loader:
    """Loads versions of `model`, which is a folder or a Hub id. Each engine has a subclass."""

    def __init__(self, model: str | Path) -> None:
        self.model = str(model)

    def open(self, source: MergedRepository, served: Version | None) -> Version:
        """Return a new version that is ready to answer. It may share parts of the `served` one."""
        raise NotImplementedError

    def read_later(self, source: MergedRepository) -> set[str]:
        """Return the files of those experts that are read only when a request needs them."""
        return set()

    def first(self) -> Version:
        """Load the version with which the server starts."""
        source = MergedRepository(self.model)
        # Offline, the model may run without them.
        with suppress(RepositoryError):
            source.fetch([REPORT, *TOKENIZER_FILES])
        return self.open(source, None)

    def next(self, served: Version, revision: str | None = None) -> Version:
        """Check and load what is there now, or return `served` if that is the same.

        A `revision` of a Hub repository also applies to later calls.
        """
        model = self.model
        if revision is not None:
            if not MergedRepository(model).source.hub_id:
                raise field_error("revision", "The server runs a folder, which has no revisions.")
            model = f"{model.partition('@')[0]}@{revision}"
        source = MergedRepository(model)
        folder, is_local = source.source.folder, not source.source.hub_id
        before = _file_states(folder)
        unread = self.read_later(source)
        if is_local:
            # A new expert is checked now, while the version can still be refused.
            unread &= expert_and_router_files(served.preparer.config).keys()
        _check(source, unread)
        is_new = fingerprint(folder) != served.fingerprint
        version = self.open(source, served) if is_new else served
        if is_new and is_local and _file_states(folder) != before:
            version.close()
            raise RepositoryError(f"{model} changed while it was being read. Reload it again.")
        self.model = model
        return version


def pinned(source: MergedRepository) -> str:
    """Return a name for this very version, whatever its link or its branch comes to point at."""
    found = source.source
    return f"{found.hub_id}@{found.revision}" if found.hub_id else str(found.folder)


def _file_states(folder: Path) -> dict[Path, tuple[int, int, int]]:
    """Return what shows that a file of the repository has been written or replaced."""
    paths = [folder / CHECKSUMS, *folder.glob("*.safetensors"), *folder.glob("*config.json")]
    states = {path: path.stat() for path in paths if path.exists()}
    return {path: (s.st_ino, s.st_size, s.st_mtime_ns) for path, s in states.items()}


def _check(source: MergedRepository, unread: set[str]) -> None:
    """Compare a merge or an export with its hashes. Its settings may have been edited."""
    folder = source.source.folder
    if not source.has(MANIFEST_FILE):
        source.config()
        (check_intact if stored_checksums(source) else verify)(source, unread)
        return
    if not (checksums := read_checksums(folder)):
        raise RepositoryError(f"{source.name} is incomplete: it lacks {CHECKSUMS}.")
    for name in checksums.keys() - {MANIFEST_FILE, OPTIONS_FILE}:
        if not (folder / name).is_file() or file_checksum(folder / name) != checksums[name]:
            raise RepositoryError(
                f"{source.name} is damaged: {name} is missing, or is not as it was exported."
            )
