"""Read one expert's file when it is needed, from a folder or the Hub, and check it by its hash."""

import json
import mmap
import os
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from .errors import RepositoryError
from .files import EXPERT_SHARD, content_id

# The keys of the tensors that an expert stores whole end so. A cast replaces only those.
WHOLE_SUFFIX = ".tensor"
ALIGNMENT = 64


def read_block(file: BinaryIO, start: int, entries: Mapping[str, Any]) -> dict[str, Tensor]:
    """Read some `entries` of a file's header into one block of memory. Its data is from `start`.

    The system gets the block back when they are dropped. The heap would be left full of holes.
    """
    sizes = {key: e["data_offsets"][1] - e["data_offsets"][0] for key, e in entries.items()}
    if start + sum(sizes.values()) > file.seek(0, os.SEEK_END):
        raise ValueError("it ends before its tensors do")
    places = [0, *accumulate(size + -size % ALIGNMENT for size in sizes.values())]
    block, tensors = mmap.mmap(-1, places[-1] + 1, access=mmap.ACCESS_COPY), {}
    for (key, entry), place in zip(entries.items(), places, strict=False):
        dtype, data = str_to_torch_dtype[entry["dtype"]], memoryview(block)[place:][: sizes[key]]
        file.seek(start + entry["data_offsets"][0])
        file.readinto(data)  # type: ignore[attr-defined]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensors[key] = flat.view(entry["shape"])
    return tensors


def read_tensors(file: BinaryIO) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, in memory of their own.

    The library holds the GIL while it reads, which would stop every other answer, and a file that
    it has mapped ends the process if it is overwritten.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (start := 8 + int.from_bytes(file.read(8), "little")) > size:
        raise ValueError("it has no whole header")
    entries = json.loads(file.read(start - 8))
    entries.pop("__metadata__", None)
    whole = {key: entries.pop(key) for key in [*entries] if key.endswith(WHOLE_SUFFIX)}
    return read_block(file, start, whole) | read_block(file, start, entries)


class ExpertFiles:
    """The experts' files in `folder`. Errors name no path, since a server's clients see them.

    Attributes:
        download: It fetches a file, by name, into the folder, if the model is from the Hub.
        stored_ids: By an expert's id in memory, its id in the folder, if a save has changed that.
    """

    def __init__(self, folder: Path, download: Callable[[str], object] | None = None) -> None:
        self.folder, self.download = folder, download
        self.stored_ids: dict[str, str] = {}

    def read(self, expert_id: str) -> dict[str, Tensor]:
        """Return an expert's tensors. They are those that were merged, or else this fails."""
        expert_id = self.stored_ids.get(expert_id, expert_id)
        name = EXPERT_SHARD.format(expert_id)
        if self.download is not None:
            try:
                self.download(name)
            except Exception as error:  # The client's errors share no base class.
                raise RepositoryError(f"{name} could not be downloaded.") from error
        try:
            with (self.folder / name).open("rb") as file:
                return self.checked(file, expert_id)
        except FileNotFoundError:
            raise RepositoryError(f"{name} is missing.") from None
        except RepositoryError:
            raise
        except OSError as error:
            raise RepositoryError(f"{name} cannot be read: {error.strerror}.") from error

    @staticmethod
    def checked(file: BinaryIO, expert_id: str) -> dict[str, Tensor]:
        """Return the tensors in `file`, unless their hash is not `expert_id`."""
        name = EXPERT_SHARD.format(expert_id)
        try:
            tensors = read_tensors(file)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RepositoryError(f"{name} is truncated or damaged: {error}.") from None
        if content_id(sorted(tensors.items())) != expert_id:
            raise RepositoryError(f"{name} is damaged: its hash is not the one in its name.")
        return tensors
