"""Writes a checkpoint's safetensors files piece by piece, and reads tensors back from them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from mediator_hf.runtime.loading import INDEX, WEIGHTS
from mediator_hf.runtime.shard_ids import join_shards, read_header, shard_id, shard_ids

# A part is held in memory until it is written. Larger models get larger ones, to keep them few.
SMALLEST_SHARD = 128_000_000
MOST_SHARDS = 200
# The parts are then joined, on disk, into files of up to this size.
LARGEST_SHARD = 5_000_000_000


def shard_limit(model_bytes: int) -> int:
    """The most that writing holds in memory."""
    return max(SMALLEST_SHARD, model_bytes // MOST_SHARDS)


def shard_groups(shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> list[list[str]]:
    """Runs of tensor names that each fill about one part."""
    sizes = {name: shape.numel() * dtype.itemsize for name, shape in shapes.items()}
    limit, room = shard_limit(sum(sizes.values())), 0
    groups: list[list[str]] = []
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    return groups


def write_shards(
    folder: Path, part: str, tensors: Iterable[tuple[str, Tensor]], limit: int = SMALLEST_SHARD
) -> None:
    """Write files whose names start with `part`. `finish_shards` makes a checkpoint of them."""

    def batches() -> Iterator[dict[str, Tensor]]:
        held: dict[str, Tensor] = {}
        size = 0
        for key, tensor in tensors:
            if held and size + tensor.nbytes > limit:
                yield held
                held.clear()
                size = 0
            # A copy, since safetensors refuses tensors that share memory.
            held[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            size += tensor.nbytes
        if held:
            yield held

    for number, batch in enumerate(batches()):
        save_file(batch, folder / f"{part}-{number:05}.safetensors", {"format": "pt"})


def part_files(folder: Path, part: str) -> list[Path]:
    return sorted(folder.glob(f"{part}-*.safetensors"))


def locate_tensors(folder: Path) -> dict[str, Path]:
    places: dict[str, Path] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as shard:
            places |= dict.fromkeys(shard.keys(), path)
    return places


def _owner(part: Path) -> str:
    """The router and each expert get their own files, so that an edit leaves the others alone."""
    found = (re.match(r"router\.|experts\.\d+\.|", key) for key in read_header(part)[0])
    owners = {match[0] for match in found if match}
    return owners.pop() if len(owners) == 1 else ""


def _join_parts(folder: Path) -> None:
    """A file that has an id is a finished shard, which an edit has carried over."""
    groups: dict[str, list[list[Path]]] = {}
    for part in sorted(folder.glob("*.safetensors")):
        if shard_id(part) is None:
            own = groups.setdefault(_owner(part), [])
            if not own or sum(path.stat().st_size for path in [*own[-1], part]) > LARGEST_SHARD:
                own.append([])
            own[-1].append(part)
    for parts in (parts for own in groups.values() for parts in own):
        join_shards(parts, parts[-1])


def finish_shards(folder: Path) -> list[str]:
    _finish_shards(folder)
    return shard_ids(folder.glob("*.safetensors"))


def _finish_shards(folder: Path) -> None:
    """Join the parts into shards with ids, under the names and index that transformers expects."""
    _join_parts(folder)
    parts = sorted(folder.glob("*.safetensors"))
    if len(parts) == 1:
        parts[0].rename(folder / WEIGHTS)
        return
    size = sum(part.stat().st_size for part in parts)
    for number, part in enumerate(parts, 1):
        part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
    weight_map = {key: path.name for key, path in locate_tensors(folder).items()}
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")


def weight_bytes(folder: Path) -> int:
    """The size on disk of a checkpoint's weight files and their index."""
    return sum(path.stat().st_size for path in folder.glob("*.safetensors*"))
