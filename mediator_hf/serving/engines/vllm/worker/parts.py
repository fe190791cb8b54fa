"""Describe the part of a stored tensor that one worker holds, and keep that part's deltas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mediator_hf.exporting.vllm_manifest import RoutedTensor
from mediator_hf.kernels.bank import Adder, DeltaBank
from mediator_hf.kernels.engine_banks import delta_bank
from mediator_hf.kernels.slot_routes import FixedRoutes
from mediator_hf.runtime.deltas import Delta, Whole

from .slicing import block

# It returns an expert's delta of the tensor with this name, if it has one.
DeltaOf = Callable[[str], Delta | None]
# A larger step is mostly prompts, so the next one is unlikely to have the same routes.
MOST_KEPT_TOKENS = 64


@dataclass
class Matrix:
    """Some `outputs` and `inputs` of the weight `name`, whose product lies from column `start`."""

    name: str
    tensor: RoutedTensor
    outputs: range
    inputs: range
    start: int = 0
    bank: DeltaBank = field(init=False)

    def open(self, slots: int, max_rank: int, like: Tensor) -> None:
        """Make the bank, with room for any delta that a later version may have."""
        sizes = len(self.inputs), len(self.outputs)
        self.bank, self.dtype = delta_bank(slots, *sizes, like, self.tensor.transposed), like.dtype
        self.bank.reserve_any(max_rank)
        self._adder: tuple[FixedRoutes, Adder] | None = None

    def put(self, slot: int, delta: Delta | None) -> None:
        """Put this part of a whole tensor's `delta` in a slot, or empty the slot."""
        if delta is not None:
            axes = self.outputs, self.inputs
            delta = block(delta, *(axes[::-1] if self.tensor.transposed else axes))
            if isinstance(delta, Whole):
                delta = Whole.of(delta.tensor.to(self.dtype))
        self.bank.put(slot, delta)
        self._adder = None

    def add(self, y: Tensor, x: Tensor, bias: Tensor | None, routes: FixedRoutes) -> None:
        """Add the deltas' products to this part's columns of the layer's output `y`."""
        if self._adder is None or self._adder[0] is not routes:
            self._adder = routes, self.bank.adder(routes, self.start)
        self._adder[1](y, x, bias)


@dataclass
class Vector:
    """Some `entries` of the norm's weight or the bias `name`, which lie from column `start`.

    Attributes:
        centre: The whole tensor in the centre.
        on_centre: What the table holds for those entries on the centre.
        table: Those entries on each route, as float32 [rows + 1, entries]. The last is the centre.
    """

    name: str
    tensor: RoutedTensor
    centre: Tensor
    entries: range
    on_centre: Tensor
    start: int = 0
    table: Tensor = field(init=False)
    _kept: tuple[FixedRoutes, Tensor] | None = field(init=False, default=None)

    def by_token(self, routes: FixedRoutes) -> Tensor:
        """Return the entries on each token's route, as float32 [tokens, entries]."""
        if self._kept is not None and self._kept[0] is routes:
            return self._kept[1]
        entries = self.table[routes.tensors.index]
        # A CUDA graph must pick them again at every step.
        is_kept = entries.is_cpu and len(entries) <= MOST_KEPT_TOKENS
        self._kept = (routes, entries) if is_kept else None
        return entries


class VectorTable:
    """Keeps all the `vectors` side by side, so that a new route takes a few operations in all."""

    def __init__(self, vectors: Sequence[Vector], rows: int, device: torch.device) -> None:
        self.vectors, self.sizes = vectors, [len(vector.entries) for vector in vectors]
        on_centre = torch.cat([torch.empty(0), *(vector.on_centre.float() for vector in vectors)])
        self.table = on_centre.to(device).repeat(rows + 1, 1)
        layers = torch.tensor([vector.tensor.layer for vector in vectors], dtype=torch.long)
        sizes = torch.tensor(self.sizes, dtype=torch.long)
        self.layers = layers.repeat_interleave(sizes).to(device)
        for vector, columns in zip(vectors, self.table.split(self.sizes, dim=1), strict=False):
            vector.table = columns

    def changes(self, delta_of: DeltaOf) -> Tensor:
        """Return how one expert differs from the centre, in a row like those of the table."""
        row = torch.zeros(self.table.shape[1], dtype=torch.float32)
        for vector, columns in zip(self.vectors, row.split(self.sizes), strict=False):
            if (delta := delta_of(vector.name)) is not None:
                columns += delta.dense(vector.centre)[vector.entries.start : vector.entries.stop]
        return row.to(self.table.device)

    def write(self, row: int, changes: Sequence[Tensor], coefficients: Tensor) -> None:
        """Give a row the centre plus these `changes`, times `coefficients` [layers, changes]."""
        by_entry = coefficients.to(self.table.device, non_blocking=True).T[:, self.layers]
        torch.add(self.table[-1], (torch.stack([*changes]) * by_entry).sum(0), out=self.table[row])
