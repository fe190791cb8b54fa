"""Keep a served folder's experts readable after a newer version has taken their files' place."""

import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.expert_files import ExpertFiles
from mediator_hf.runtime.files import EXPERT_SHARD

# So many descriptors are left for connections and everything else.
SPARE_DESCRIPTORS = 1024


def make_room_for_files(count: int) -> bool:
    """Return whether this process may open so many more files, and raise its limit if need be."""
    if sys.platform == "win32":
        # An open file could not be replaced there.
        return False
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        needed = len([*Path("/dev/fd").iterdir()]) + count + SPARE_DESCRIPTORS
        if soft != resource.RLIM_INFINITY and soft < needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        return True
    return False


class KeptFiles(ExpertFiles):
    """Holds each expert's file open until `close`, since an open file outlives its deletion."""

    def __init__(self, folder: Path, expert_ids: Collection[str]) -> None:
        super().__init__(folder)
        self.kept: dict[str, BinaryIO] = {}
        for expert_id in expert_ids if make_room_for_files(len(expert_ids)) else ():
            with suppress(OSError):
                self.kept[expert_id] = (folder / EXPERT_SHARD.format(expert_id)).open("rb", 0)

    def read(self, expert_id: str, whole_dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Read the file in the folder, which may have been mended, or else the one that was."""
        try:
            return super().read(expert_id, whole_dtype)
        except RepositoryError:
            if expert_id not in self.kept:
                raise
        return self.checked(self.kept[expert_id].fileno(), expert_id, whole_dtype)

    def close(self) -> None:
        while self.kept:
            self.kept.popitem()[1].close()
