"""Check a verb's output before any work, and keep its inputs watched while it writes.

`merge`, `add`, `remove`, `refit`, `tune` and `export` all go through `Preflight`.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from mediator_hf.checkpoints.watching import WatchedFiles, unchanged
from mediator_hf.devices import BEST, CPU, best_device
from mediator_hf.job.distributed import Distributed
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.carrying import carried_checksums, untouched_files
from mediator_hf.repository.storage.checksums import Checksum
from mediator_hf.repository.storage.staging import check_destination, check_free_disk, staged
from mediator_hf.repository.storage.verification import check_intact, stored_checksums
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION


class Preflight:
    """The checks on an output folder, which come in order of their cost.

    Making one refuses an `out` that cannot be written, or that would replace one of the `inputs`
    or the `merged` repository that the verb reads. Call `require_disk` once the size is known, and
    do the work inside `writing`. Add to `watched` any other model whose weights the work reads.
    """

    def __init__(
        self,
        out: str | Path,
        overwrite: bool,
        inputs: Iterable[str | Path] = (),
        merged: MergedRepository | None = None,
    ) -> None:
        self.out, self.overwrite, self.merged = out, overwrite, merged
        self.watched: list[WatchedFiles] = []
        self.protect(inputs if merged is None else [merged.source.folder, *inputs])

    def protect(self, inputs: Iterable[str | Path]) -> None:
        """Refuse an output that is, or contains, one of these further inputs."""
        check_destination(self.out, inputs, self.overwrite)

    def require_disk(self, needed_bytes: int) -> None:
        check_free_disk(self.out, needed_bytes)

    @contextmanager
    def writing(
        self, resume_key: str | None = None, carries_weights: bool = False
    ) -> Iterator[Path]:
        """Yield a folder that replaces `out` if the block succeeds and no watched input changed.

        The folder holds the work of a stopped run if that had the same `resume_key`. Work that
        `carries_weights` over as they are is spared the hashing of those that nobody has touched.
        """
        known = None
        if (merged := self.merged) is not None:
            folder, checksums = merged.source.folder, stored_checksums(merged)
            untouched = _untouched_weights(merged, checksums) if carries_weights else set()
            experts = untouched.intersection(merged.source.expert_and_router_files)
            # The files are watched first, so that what is verified is also what the work reads.
            files = WatchedFiles(merged.name, merged.source)
            files.weights(unread=experts)
            self.watched.append(files)
            check_intact(merged, unread=untouched)
            known = partial(carried_checksums, folder, checksums)
        with staged(self.out, self.overwrite, resume_key, known) as new, unchanged(self.watched):
            yield new


def _untouched_weights(merged: MergedRepository, checksums: dict[str, Checksum]) -> set[str]:
    """Return the files of the centre and of experts that an edit may carry over unread."""
    if merged.stored_format != FORMAT_VERSION:
        return set()
    experts = (name for name, owner in merged.source.expert_and_router_files.items() if owner)
    weights = {*merged.source.centre_files(), *experts}
    return weights & untouched_files(merged.source.folder, checksums)


def announce(lines: Iterable[str]) -> None:
    """Tell the user now, while there is still time to stop. Under torchrun, one process prints."""
    if os.environ.get("RANK", "0") == "0":
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def chosen_device(distributed: Distributed, name: str, needed_bytes: int) -> torch.device:
    """Return the device to work on, and announce the choice if the user left it to us."""
    device = distributed.device(name, needed_bytes)
    if name == BEST and (best := best_device()) != CPU:
        cause = f"{best} cannot give it {needed_bytes / 1e9:.1f} GB; --device {best} overrides"
        announce([f"Working on {device}" + (f", since {cause}." if device == CPU else ".")])
    return device
