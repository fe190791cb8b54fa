"""Keep in a worker's banks the experts that its batches need, and drop those unused for longest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.exporting.manifest import PROBE_SCALE
from mediator_hf.exporting.vllm_experts import unpacked
from mediator_hf.exporting.vllm_manifest import VllmManifest, module_kind
from mediator_hf.runtime.deltas import Delta, Factors
from mediator_hf.runtime.expert_files import read_tensors
from mediator_hf.runtime.files import EXPERT_SHARD

from ..tickets import PROBE_PREFIX
from .parts import DeltaOf, Matrix, VectorTable


class Resident(NamedTuple):
    """An expert's `slot` in every bank, its row of changes to the `vectors`, and its size.

    `folder` is that of the version which last asked for it.
    """

    slot: int
    vectors: Tensor
    bytes: int
    folder: str


class ResidentExperts:
    """Holds up to `slots` experts, for which `room` is the most bytes in the first version.

    After a reload, the experts of other versions make way as soon as that room is full.
    """

    def __init__(
        self,
        matrices: Sequence[Matrix],
        vectors: VectorTable,
        manifest: VllmManifest,
        slots: int,
        like: Tensor,
    ) -> None:
        self.matrices, self.vectors, self.capacity = matrices, vectors, manifest.capacity
        # The expert that was used longest ago is first.
        self.held: dict[str, Resident] = {}
        self.free_slots = [*range(slots)][::-1]
        sizes = {expert.id: expert.bytes for expert in manifest.experts.values()}
        self.room = sum(sorted(sizes.values())[-slots:])
        # vLLM gives its cache all the memory that is free at start-up, before any expert is read.
        self.reserved = None if like.is_cpu else like.new_empty(self.room, dtype=torch.uint8)
        for matrix in matrices:
            matrix.open(slots, self.capacity.max_rank, like)

    def hold(self, folders: Mapping[str, str]) -> set[str]:
        """Hold these experts, given each id's folder. Return the ids of those that made way."""
        dropped = set()
        for expert_id in folders.keys() & self.held.keys():
            self.held[expert_id] = self.held.pop(expert_id)._replace(folder=folders[expert_id])
        for expert_id in sorted(folders.keys() - self.held.keys()):
            self.reserved = None
            delta_of, size = self._read(expert_id, Path(folders[expert_id]))
            for idle in [held for held in self.held if held not in folders]:
                taken = sum(resident.bytes for resident in self.held.values())
                is_stale = self.held[idle].folder not in folders.values()
                if not self.free_slots or (is_stale and taken + size > self.room):
                    self._drop(idle)
                    dropped.add(idle)
            slot = self.free_slots.pop()
            for matrix in self.matrices:
                matrix.put(slot, delta_of(matrix.name))
            self.held[expert_id] = Resident(
                slot, self.vectors.changes(delta_of), size, folders[expert_id]
            )
        return dropped

    def _drop(self, expert_id: str) -> None:
        self.free_slots.append(slot := self.held.pop(expert_id).slot)
        for matrix in self.matrices:
            matrix.put(slot, None)

    def _read(self, expert_id: str, folder: Path) -> tuple[DeltaOf, int]:
        """Return an expert's deltas and their bytes. The API server has checked its file."""
        tensors = self.capacity.tensors
        if expert_id.startswith(PROBE_PREFIX):
            kind = expert_id.removeprefix(PROBE_PREFIX)
            probes = {n: _probe(tensors[n].shape) for n in tensors if module_kind(n) == kind}
            return probes.get, 0
        with (folder / EXPERT_SHARD.format(expert_id)).open("rb") as file:
            # A buffer that is kept must not keep alive the others, which may have been sliced.
            stored = {key: tensor.clone() for key, tensor in read_tensors(file).items()}
        deltas = unpacked(stored, self.capacity)
        size = sum(tensor.nbytes for tensor in stored.values())
        return lambda name: deltas.get(tensors[name].stored_as), size


def _probe(shape: Sequence[int]) -> Delta:
    """Return a large delta of rank 1, which is the same in every worker."""
    generator, size = torch.Generator().manual_seed(0), torch.Size(shape)
    left, right = (
        PROBE_SCALE * torch.randn(sides, generator=generator, dtype=torch.float32).sign()
        for sides in ((size[:-1].numel(), 1), (1, size[-1]))
    )
    return Factors.of(size, left, right)
