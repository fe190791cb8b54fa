"""Reading single tensors from safetensors and .bin files, under their names on disk."""

import pickle
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.shard_ids import read_header

Result = TypeVar("Result")


class TensorFiles:
    """A file is open only for the length of one read, so memory does not grow with use.

    The safetensors library would parse the header at each read, which takes longer than the read.
    With a `watch`, a read fails if its file has changed.
    """

    def __init__(self, paths: list[Path], watch: WatchedFiles | None = None) -> None:
        self._watch = watch
        self.headers: dict[str, Tensor] = {}  # meta tensors: a shape and a dtype
        self._paths: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        self._scratch: list[tempfile.TemporaryDirectory[str]] = []
        self._copies: dict[Path, Path] = {}
        for path in paths:
            with reading(path.name):
                headers = self._watched(path, partial(self._open, path))
            if repeated := headers.keys() & self.headers.keys():
                raise CheckpointError(f"{min(repeated)} is in two shards, one being {path.name}")
            self.headers |= headers
            self._paths |= dict.fromkeys(headers, path)

    def read(self, key: str) -> Tensor:
        path = self._paths[key]
        with reading(f"{key} from {path.name}"):
            return self._watched(path, partial(self._read, key, path))

    def _watched(self, path: Path, read: Callable[[], Result]) -> Result:
        return self._watch.read(path, read) if self._watch else read()

    def _open(self, path: Path) -> dict[str, Tensor]:
        if path.suffix == ".safetensors":
            headers: dict[str, Tensor] = load_state_dict(str(path), map_location="meta")
            entries, _, start = read_header(path)
            self._offsets |= {key: start + at["data_offsets"][0] for key, at in entries.items()}
            return headers
        self._copies[path] = path if zipfile.is_zipfile(path) else self._mappable_copy(path)
        return {key: value.to("meta") for key, value in _unpickle(self._copies[path]).items()}

    def _read(self, key: str, path: Path) -> Tensor:
        if key not in self._offsets:
            tensor = _unpickle(self._copies[path])[key]
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        data = torch.empty(self.headers[key].nbytes, dtype=torch.uint8, device="cpu")
        with path.open("rb") as file:
            file.seek(self._offsets[key])
            if file.readinto(data.numpy().data) != len(data):
                raise CheckpointError(f"{path.name} ends before its tensor {key} does")
        return data.view(self.headers[key].dtype).view(self.headers[key].shape)

    def _mappable_copy(self, path: Path) -> Path:
        """Files from before torch 1.6 can only be loaded whole, so do that just once."""
        self._scratch.append(tempfile.TemporaryDirectory(prefix="mediator-"))
        copy = Path(self._scratch[-1].name, path.name)
        torch.save(_unpickle(path, mmap=False), copy)
        return copy


def _unpickle(path: Path, mmap: bool = True) -> dict[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path.name} is damaged or holds more than tensors, so torch's weights-only "
            "loader refuses it; supply safetensors"
        ) from None
