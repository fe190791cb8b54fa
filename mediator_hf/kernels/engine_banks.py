"""Give another engine a bank of deltas for its device: Triton's on a GPU, and else the CPU kernel.

Only the installed package uses this file, so unlike its neighbours it may import the runtime.
"""

from typing import Any

import torch
from torch import Tensor

from mediator_hf.runtime.deltas import Delta, Whole
from mediator_hf.runtime.products import Product, exact_product

from . import cpu, gpu
from .bank import Adder, DeltaBank
from .slot_routes import FixedRoutes, SlotRoutes


def delta_bank(
    slots: int, inputs: int, outputs: int, like: Tensor, transposed: bool = False
) -> DeltaBank:
    """Return a bank of empty slots, for inputs with the dtype and the device of `like`."""
    like = like.new_empty(0)
    if gpu.kernel_takes(like):
        return gpu.GpuBank([None] * slots, inputs, outputs, transposed, like.device)
    return HostBank(slots, inputs, outputs, transposed, like)


class HostBank(DeltaBank):
    """A bank that reads the routes on the host, and so cannot be part of a CUDA graph.

    The CPU kernel applies the deltas that it can read, which are `structs`. torch applies the rest,
    by their `products`.
    """

    def __init__(
        self, slots: int, inputs: int, outputs: int, transposed: bool, like: Tensor
    ) -> None:
        super().__init__(inputs, outputs, transposed, like.device)
        self.like = like
        self.deltas: list[Delta | None] = [None] * slots
        self.structs: dict[int, cpu.DeltaStruct] = {}
        self.products: dict[int, Product] = {}
        self._last_kernel: tuple[tuple[int, ...], cpu.KernelLayer] | None = None

    def _put(self, slot: int, delta: Any | None) -> None:
        slot = range(len(self.deltas))[slot]
        self.deltas[slot] = delta
        self.structs.pop(slot, None)
        self.products.pop(slot, None)
        if delta is not None:
            is_native = self.like.is_cpu and cpu.kernel() is not None
            if is_native and (struct := cpu.described(delta, self.transposed)) is not None:
                self.structs[slot] = struct
            else:
                self.products[slot] = exact_product(delta, self.transposed, self.like)
        self._last_kernel = None

    def _kernel(self, slots: tuple[int, ...]) -> cpu.KernelLayer:
        """Return the kernel for the structs in these slots, whose order is that of its sums."""
        if self._last_kernel is None or self._last_kernel[0] != slots:
            structs = [self.structs[slot] for slot in slots]
            kernel = cpu.KernelLayer(structs, self.inputs, self.outputs, self.transposed)
            self._last_kernel = slots, kernel
        return self._last_kernel[1]

    def adder(self, routes: FixedRoutes, start: int = 0) -> Adder:
        slots, coefficients = routes.by_slot
        if not self.products.keys().isdisjoint(slots):
            return super().adder(routes, start)
        columns = [column for column, slot in enumerate(slots) if slot in self.structs]
        if not columns:
            return lambda y, x, bias: None
        if len(columns) < len(slots):
            coefficients = coefficients[:, columns]
        add = self._kernel(tuple(slots[column] for column in columns)).adder(coefficients, start)
        return lambda y, x, bias: add(y, x)

    def _by_slot(self, routes: SlotRoutes) -> Tensor:
        """Return the coefficients as [segments, slots]."""
        # The index -1 picks the spare last row.
        by_route = routes.coefficients.new_zeros(len(routes.slots) + 1, len(self.deltas))
        return by_route.scatter_add_(1, routes.slots, routes.coefficients)[routes.index]

    def _add(
        self,
        y: Tensor,
        x: Tensor,
        routes: SlotRoutes,
        segment_length: int,
        bias: Tensor | None,
        shifts: Tensor | None,
    ) -> None:
        coefficients = self._by_slot(routes)
        if self.products:
            self._add_in_torch(y, x, coefficients.repeat_interleave(segment_length, dim=0), bias)
        if self.structs:
            # Sums run in the order of the slots, and not in that in which they were filled.
            slots = sorted(self.structs)
            self._kernel(tuple(slots)).add_in_place(y, x, coefficients[:, slots])
        if shifts is not None:
            by_segment = torch.where(routes.index[:, None] < 0, 0, shifts[routes.index])
            y.unflatten(0, (-1, segment_length)).add_(by_segment[:, None])

    def _add_in_torch(
        self, y: Tensor, x: Tensor, coefficients: Tensor, bias: Tensor | None
    ) -> None:
        used = [slot for slot in slots_in_use(coefficients) if slot in self.products]
        if not used:
            return
        total = y.float()
        if wholes := [slot for slot in used if isinstance(self.deltas[slot], Whole)]:
            replaced = coefficients[:, wholes].sum(1, keepdim=True)
            total = total * (1 - replaced) + (0 if bias is None else replaced * bias)
        for slot in used:
            users = coefficients[:, slot].nonzero()[:, 0]
            change = self.products[slot].multiply(x[users]) * coefficients[users, slot, None]
            total.index_add_(0, users, change.float())
        y.copy_(total)

    def _add_rows(self, y: Tensor, ids: Tensor, routes: SlotRoutes, segment_length: int) -> None:
        coefficients = self._by_slot(routes)
        if self.products:
            self._add_rows_in_torch(y, ids, coefficients.repeat_interleave(segment_length, dim=0))
        if self.structs:
            slots = sorted(self.structs)
            self._kernel(tuple(slots)).add_rows(y, ids, coefficients[:, slots])

    def _add_rows_in_torch(self, y: Tensor, ids: Tensor, coefficients: Tensor) -> None:
        coefficients *= ((ids >= 0) & (ids < self.outputs))[:, None]
        total = y.to(torch.float32, copy=True)
        for slot in slots_in_use(coefficients):
            if (delta := self.deltas[slot]) is None or slot in self.structs:
                continue
            users = coefficients[:, slot].nonzero()[:, 0]
            if isinstance(delta, Whole):
                rows = delta.tensor.view(self.outputs, self.inputs)[
                    ids[users].to(delta.tensor.device)
                ]
                change = rows.to(total) - y[users]
            else:
                # Of the centre, the other encodings need only the device.
                change = delta.lookup(ids[users].long(), y)
            total.index_add_(0, users, change * coefficients[users, slot, None])
        y.copy_(total)


def slots_in_use(coefficients: Tensor) -> list[int]:
    return coefficients.any(0).nonzero()[:, 0].tolist()
