"""Read one expert's file when it is needed, from a folder or the Hub, and check it by its hash."""

import json
import math
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from .errors import RepositoryError
from .files import EXPERT_SHARD, ContentHash, tensor_bytes

# The keys of the tensors that an expert stores whole end so. Only those take the model's dtype.
WHOLE_SUFFIX = ".tensor"
ALIGNMENT = 64
# A damaged header may lead to any of these.
HEADER_ERRORS = AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError


def in_one_block(layout: Mapping[str, tuple[Sequence[int], torch.dtype]]) -> dict[str, Tensor]:
    """Return blank tensors of these shapes and dtypes, in one block of memory.

    The system gets the block back when they are dropped. The heap would be left full of holes.
    """
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layout.values()]
    *starts, end = 0, *accumulate(size + -size % ALIGNMENT for size in sizes)
    block, tensors = memoryview(mmap.mmap(-1, end + 1, access=mmap.ACCESS_COPY)), {}
    for (key, (shape, dtype)), start, size in zip(layout.items(), starts, sizes, strict=True):
        data = block[start : start + size]
        flat = torch.frombuffer(data, dtype=dtype) if size else torch.empty(0, dtype=dtype)
        tensors[key] = flat.view(shape)
    return tensors


def read_tensors(
    file: BinaryIO, whole_dtype: torch.dtype | None = None, content: ContentHash | None = None
) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file, and add them to `content` as they are stored.

    The library holds the GIL while it reads, which would stop every other answer, and a file that
    it has mapped ends the process if it is overwritten.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (start := 8 + int.from_bytes(file.read(8), "little")) > size:
        raise ValueError("it has no whole header")
    entries = json.loads(file.read(start - 8))
    entries.pop("__metadata__", None)
    layout = {key: (e["shape"], str_to_torch_dtype[e["dtype"]]) for key, e in entries.items()}
    if start + sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values()) > size:
        raise ValueError("it ends before its tensors do")
    wholes = (key for key in layout if key.endswith(WHOLE_SUFFIX))
    cast = {key: (layout[key][0], whole_dtype) for key in wholes if whole_dtype}
    tensors = in_one_block(layout | cast)
    for key, (shape, dtype) in sorted(layout.items()):
        # Only one tensor at a time is in memory in two dtypes.
        place = tensors[key]
        stored = place if place.dtype == dtype else in_one_block({key: (shape, dtype)})[key]
        file.seek(start + entries[key]["data_offsets"][0])
        file.readinto(tensor_bytes(stored))  # type: ignore[attr-defined]
        place.copy_(stored)
        if content is not None:
            content.add(key, stored)
    return tensors


class ExpertFiles:
    """The experts' files in `folder`. Errors name no path, since a server's clients see them.

    Attributes:
        download: It fetches a file, by name, into the folder, if the model is from the Hub.
        stored_ids: By an expert's id in memory, its id in the folder, if a save has changed that.
    """

    def __init__(self, folder: Path, download: Callable[[str], object] | None = None) -> None:
        self.folder, self.download = folder, download
        self.stored_ids: dict[str, str] = {}

    def read(self, expert_id: str, whole_dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Return an expert's tensors. They are those that were merged, or else this fails."""
        expert_id = self.stored_ids.get(expert_id, expert_id)
        name = EXPERT_SHARD.format(expert_id)
        if self.download is not None:
            try:
                self.download(name)
            except Exception as error:  # The client's errors share no base class.
                raise RepositoryError(f"{name} could not be downloaded.") from error
        return self.checked(self.folder / name, expert_id, whole_dtype)

    @staticmethod
    def checked(
        source: Path | int, expert_id: str, whole_dtype: torch.dtype | None
    ) -> dict[str, Tensor]:
        """Return the tensors at a path or a descriptor, unless their hash is not `expert_id`."""
        name, content = EXPERT_SHARD.format(expert_id), ContentHash()
        try:
            with open(source, "rb", closefd=isinstance(source, Path)) as file:
                tensors = read_tensors(file, whole_dtype, content)
        except FileNotFoundError:
            raise RepositoryError(f"{name} is missing.") from None
        except OSError as error:
            raise RepositoryError(f"{name} cannot be read: {error.strerror}.") from error
        except HEADER_ERRORS as error:
            raise RepositoryError(f"{name} is truncated or damaged: {error}.") from None
        if content.id != expert_id:
            raise RepositoryError(f"{name} is damaged: its hash is not the one in its name.")
        return tensors
