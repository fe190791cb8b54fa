"""Write weights in parts that fit in memory, and pack those into a repository's weight files."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.runtime.files import (
    EXPERT_SHARD,
    ID_KEY,
    INDEX,
    NO_DELTAS,
    WEIGHTS,
    content_id,
    shard_metadata,
    tensor_bytes,
)
from mediator_hf.runtime.router_files import router_file

Value = TypeVar("Value")

CENTRE, ROUTER = "backbone.", "router."
# A part is held in memory until it is written. Larger models get larger ones, to keep them few.
SMALLEST_SHARD = 128_000_000
MOST_SHARDS = 200
# The centre's parts are then joined, on disk, into files of up to this size.
LARGEST_SHARD = 5_000_000_000
DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def shard_limit(model_bytes: int) -> int:
    """Return the most bytes that writing a model of this size holds in memory."""
    return max(SMALLEST_SHARD, model_bytes // MOST_SHARDS)


def _runs(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Cut the names, in order, into runs of at most `limit` bytes, or of one larger name."""
    runs: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            runs.append([])
            room = limit
        runs[-1].append(name)
        room -= size
    return runs


def shard_groups(shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> list[list[str]]:
    """Return runs of tensor names that each fill about one part."""
    sizes = {name: shape.numel() * dtype.itemsize for name, shape in shapes.items()}
    return _runs(sizes, shard_limit(sum(sizes.values())))


def write_shards(
    folder: Path, part: str, tensors: Iterable[tuple[str, Tensor]], limit: int = SMALLEST_SHARD
) -> list[Path]:
    """Write and return files named after `part`. A `finish_` function makes a model of them."""

    def batches() -> Iterator[dict[str, Tensor]]:
        held: dict[str, Tensor] = {}
        size = 0
        for key, tensor in tensors:
            if held and size + tensor.nbytes > limit:
                yield held
                held.clear()
                size = 0
            # It is copied, since safetensors refuses tensors that share memory.
            held[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            size += tensor.nbytes
        if held:
            yield held

    paths = []
    for number, batch in enumerate(batches()):
        paths.append(folder / f"{part}-{number:05}.safetensors")
        save_file(batch, paths[-1], {"format": "pt"})
    return paths


def part_files(folder: Path, part: str) -> list[Path]:
    return sorted(folder.glob(f"{part}-*.safetensors"))


def keys_in(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())


def write_index(folder: Path, shards: Mapping[str, Iterable[str]]) -> None:
    """List the keys of each of the centre's files, unless there is only one."""
    if len(shards) > 1:
        size = sum((folder / name).stat().st_size for name in shards)
        weight_map = {key: name for name, keys in shards.items() for key in sorted(keys)}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")


def centre_names(count: int) -> list[str]:
    """Return the names that transformers expects of a checkpoint in `count` files."""
    if count == 1:
        return [WEIGHTS]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def by_router_file(values: Mapping[str, Value]) -> dict[str, dict[str, Value]]:
    """Split values under the keys of a router's state_dict() by the file that holds each key."""
    files: dict[str, dict[str, Value]] = {}
    for key, value in values.items():
        files.setdefault(router_file(key), {})[key] = value
    return dict(sorted(files.items()))


class Packer:
    """Moves tensors from the files `parts` into finished weight files, with ids, in `folder`.

    Each `plan_` method starts some files, and `write` fills them all. The safetensors library
    writes only what is all in memory, and its metadata in no fixed order, so this lays them out.
    """

    def __init__(self, parts: Sequence[Path], folder: Path) -> None:
        self.folder = folder
        self.tensors = TensorFiles(list(parts))
        self._keys = {part: keys_in(part) for part in parts}
        self._sorted_keys = sorted(self.tensors.headers)
        # By its key in the parts, the file that a tensor goes to and its offset there.
        self._places: dict[str, tuple[Path, int]] = {}
        self._centre: dict[str, list[str]] = {}

    def plan_centre(self, prefix: str, metadata: Mapping[str, str]) -> list[str]:
        """Plan the checkpoint of the tensors whose keys start with `prefix`, and return its ids."""
        keys = (key for keys in self._keys.values() for key in keys if key.startswith(prefix))
        runs = _runs({key: self.tensors.headers[key].nbytes for key in keys}, LARGEST_SHARD)
        self._centre = dict(zip(centre_names(len(runs)), runs, strict=True))
        return [
            self._plan(name, {k: k for k in run}, metadata) for name, run in self._centre.items()
        ]

    def plan_expert(self, prefix: str) -> str:
        """Plan an expert's file, in which the keys lose `prefix`, and return its id."""
        keys = self._under(prefix)
        return self._plan(EXPERT_SHARD, keys, {}) if keys else NO_DELTAS

    def plan_router(self, prefix: str) -> list[str]:
        """Plan the router's files, if it has any tensors, and return their ids."""
        files = by_router_file(self._under(prefix))
        return [self._plan(name, keys, {}) for name, keys in files.items()]

    def write(self, delete_parts: bool) -> None:
        for part, keys in self._keys.items():
            planned = filter(self._places.__contains__, keys)
            for path, run in groupby(planned, lambda key: self._places[key][0]):
                with path.open("rb+") as file:
                    for key in run:
                        file.seek(self._places[key][1])
                        file.write(tensor_bytes(self.tensors.read(key)))
            if delete_parts:
                # It goes at once, so that the disk never holds the model twice.
                part.unlink()
        write_index(self.folder, self._centre)

    def _under(self, prefix: str) -> dict[str, str]:
        start = bisect_left(self._sorted_keys, prefix)
        stop = bisect_right(self._sorted_keys, prefix, start, key=lambda key: key[: len(prefix)])
        return {key.removeprefix(prefix): key for key in self._sorted_keys[start:stop]}

    def _plan(self, name: str, keys: Mapping[str, str], metadata: Mapping[str, str]) -> str:
        """Write a file's header, and return its id. `keys` maps its keys to those in the parts."""
        shard_id = content_id((key, self.tensors.read(keys[key])) for key in sorted(keys))
        path = self.folder / name.format(shard_id)
        if name == EXPERT_SHARD and path.exists():
            return shard_id  # Another expert has the same deltas.
        blanks = {key: self.tensors.headers[source] for key, source in keys.items()}
        entries, starts, end = {}, {}, 0
        # With the widest types first, every tensor is aligned.
        for key in sorted(keys, key=lambda key: (-blanks[key].element_size(), key)):
            starts[key], end = end, end + blanks[key].nbytes
            entries[key] = {
                "dtype": DTYPE_NAMES[blanks[key].dtype],
                "shape": list(blanks[key].shape),
                "data_offsets": [starts[key], end],
            }
        metadata = dict(sorted({**metadata, ID_KEY: shard_id}.items()))
        header = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":"))
        header += " " * (-len(header) % 8)
        data = path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
        self._places |= {keys[key]: (path, data + start) for key, start in starts.items()}
        return shard_id


def finish_shards(folder: Path) -> list[str]:
    """Turn the parts in `folder` into one stock checkpoint, and return the ids of its files."""
    packer = Packer(sorted(folder.glob("*.safetensors")), folder)
    shard_ids = packer.plan_centre("", {"format": "pt"})
    packer.write(delete_parts=True)
    return shard_ids


def expert_prefix(name: str) -> str:
    """Return how the keys of an expert's tensors start in the parts, before it has an id."""
    return f"experts.{name}."


class ShardIds(NamedTuple):
    centre: list[str]
    router: list[str]
    experts: dict[str, str]


def finish_merge(folder: Path, experts: Iterable[str]) -> ShardIds:
    """Turn the parts in `folder` into files of the centre, the router and the named `experts`."""
    packer = Packer(sorted(folder.glob("*.safetensors")), folder)
    ids = ShardIds(
        packer.plan_centre(CENTRE, {"format": "pt"}),
        packer.plan_router(ROUTER),
        {name: packer.plan_expert(expert_prefix(name)) for name in experts},
    )
    packer.write(delete_parts=True)
    return ids


def shard_id(path: Path) -> str | None:
    return shard_metadata(path).get(ID_KEY)


def hashed_id(path: Path) -> str:
    """Return the id that a weight file's tensors have now."""
    tensors = TensorFiles([path])
    return content_id((key, tensors.read(key)) for key in sorted(tensors.headers))


def weight_bytes(folder: Path) -> int:
    """Return the size on disk of a model's weight files and their index."""
    return sum(path.stat().st_size for path in folder.glob("*.safetensors*"))
