"""Read single tensors from safetensors and .bin files, under their names on disk."""

import pickle
import tempfile
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.runtime.errors import CheckpointError

Result = TypeVar("Result")


class TensorFiles:
    """This reads the tensors of a checkpoint's shards one at a time.

    A file is open only for the length of one read, so memory does not grow with use. `headers` has
    a meta tensor for each key, which gives its shape and dtype. With a `watch`, a read fails if its
    file has changed.
    """

    def __init__(self, paths: list[Path], watch: WatchedFiles | None = None) -> None:
        self._watch = watch
        self.headers: dict[str, Tensor] = {}
        self._paths: dict[str, Path] = {}
        self._offsets: dict[str, int] = {}
        self._scratch: list[tempfile.TemporaryDirectory[str]] = []
        # For each .bin file, this is the file itself or a copy that torch can map.
        self._mappable: dict[Path, Path] = {}
        for path in paths:
            with reading(path.name):
                headers = self._watched(path, partial(self._read_headers, path))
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

    def _read_headers(self, path: Path) -> dict[str, Tensor]:
        if path.suffix == ".safetensors":
            headers, offsets = _safetensors_layout(path)
            self._offsets |= offsets
            return headers
        self._mappable[path] = path if zipfile.is_zipfile(path) else self._mappable_copy(path)
        return {key: value.to("meta") for key, value in _unpickle(self._mappable[path]).items()}

    def _read(self, key: str, path: Path) -> Tensor:
        if path.suffix != ".safetensors":
            tensor = _unpickle(self._mappable[path])[key]
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        # The library would parse the header at each read, and its tensors are not aligned as
        # torch's are, on which the last bits of a product can depend.
        header = self.headers[key]
        data = torch.empty(header.nbytes, dtype=torch.uint8, device="cpu")
        with path.open("rb") as file:
            file.seek(self._offsets[key])
            if file.readinto(data.numpy().data) != len(data):
                raise CheckpointError(f"{path.name} ends before its tensor {key} does")
        return data.view(header.dtype).view(header.shape)

    def _mappable_copy(self, path: Path) -> Path:
        """Save a file from before torch 1.6 again, since torch can only load those whole."""
        self._scratch.append(tempfile.TemporaryDirectory(prefix="mediator-"))
        copy = Path(self._scratch[-1].name, path.name)
        torch.save(_unpickle(path, mmap=False), copy)
        return copy


@lru_cache(4096)
def _header(dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Return a meta tensor. A thousand adapters have half a million tensors, of a few shapes."""
    if dtype not in str_to_torch_dtype:
        raise ValueError(f"it has a tensor of the unknown type {dtype}")
    return torch.empty(shape, dtype=str_to_torch_dtype[dtype], device="meta")


def _safetensors_layout(path: Path) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Return each tensor's header, and the byte at which it starts.

    The library has checked that the tensors lie end to end, and that the last one ends the file.
    """
    with safe_open(path, "pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        headers = {k: _header(part.get_dtype(), (*part.get_shape(),)) for k, part in slices.items()}
        keys = file.offset_keys()
    offsets, position = {}, path.stat().st_size
    for key in reversed(keys):
        position -= headers[key].nbytes
        offsets[key] = position
    return headers, offsets


def _unpickle(path: Path, mmap: bool = True) -> dict[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path.name} is damaged or holds more than tensors, so torch's weights-only "
            "loader refuses it; supply safetensors"
        ) from None
