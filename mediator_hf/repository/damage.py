"""Name the file at fault when transformers cannot load a merge, since its errors do not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from mediator_hf.runtime.errors import MediatorError, RepositoryError
from mediator_hf.runtime.files import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    WEIGHTS,
    read_json,
    shard_metadata,
)

# A local refresh works in this folder of the repository, and removes it when it has finished.
REFRESH_FOLDER = ".mediator-refresh"
# Once this is there, the refresh has written everything, and may have moved some of it into place.
READY = f"{REFRESH_FOLDER}/ready"


def _local_folder(source: Any, arguments: dict[str, Any]) -> Path | None:
    """Return where a repository's files are on this machine, if anywhere. Nothing is downloaded."""
    if source is None:
        return None
    if Path(source).is_dir():
        return Path(source, arguments.get("subfolder") or "")
    location = {key: arguments.get(key) for key in ("cache_dir", "revision", "subfolder")}
    with suppress(OSError, ValueError):
        if found := cached_file(source, CONFIG, local_files_only=True, **location):
            return Path(found).parent
    return None


def _centre_files(folder: Path) -> list[Path]:
    """Return the files that transformers would load the centre from."""
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not any(folder.glob("model*.safetensors*")):
        return []
    index = read_json(folder / INDEX)
    if "metadata" not in index or not isinstance(index.get("weight_map"), dict):
        raise RepositoryError(f"The repository is damaged: {INDEX} lists no tensors.")
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def check_no_stopped_refresh(folder: Path) -> None:
    """Refuse a folder that may hold some files from before a refresh and some from after it."""
    if (folder / READY).is_dir():
        raise RepositoryError(
            f"A refresh of {folder} has not finished. Nothing is lost: run `mediator refresh` on "
            "it again."
        )


@contextmanager
def naming_damage(source: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Explain a failure of from_pretrained(`source`, `arguments`) by a damaged file, if one is."""
    try:
        yield
    except Exception as error:
        if folder := _local_folder(source, arguments):
            check_no_stopped_refresh(folder)
        if isinstance(error, MediatorError):
            raise
        if folder:
            if (folder / GENERATION_CONFIG).exists():
                read_json(folder / GENERATION_CONFIG)
            for path in filter(Path.exists, _centre_files(folder)):
                shard_metadata(path)
        if isinstance(error, OSError):
            raise RepositoryError(str(error)) from error
        raise
