"""Hold one projection's deltas in numbered slots, and add any mix of them to its output.

A bank needs no model and no RouteContext, so another engine can use it as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .slot_routes import FixedRoutes, SlotRoutes

# It takes the `y`, `x` and `bias` of `DeltaBank.add`.
Adder = Callable[[Tensor, Tensor, Tensor | None], object]


class DeltaBank(ABC):
    """The deltas of a weight [outputs, inputs], stored as [inputs, outputs] if `transposed`.

    An empty slot changes nothing. A bank holds a delta's tensors until its slot is overwritten.
    """

    def __init__(self, inputs: int, outputs: int, transposed: bool, device: torch.device) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.transposed, self.device = transposed, device

    def put(self, slot: int, delta: Any | None) -> None:
        """Put a delta in a slot, or empty the slot."""
        if delta is not None:
            self.reserve(delta)
        self._put(slot, delta)

    def reserve(self, delta: Any) -> None:
        """Make room for a delta that may be put later, and that may be on the meta device.

        Do this for every such delta before capturing a CUDA graph, which fixes a launch's size.
        """
        shape = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        if (delta.height, delta.width) != shape:
            raise ValueError(f"A bank of {list(shape)} was given a delta of {list(delta.shape)}.")

    def reserve_any(self, max_rank: int) -> None:  # noqa: B027
        """Make room for every delta of this shape, apart from factors above `max_rank`."""

    def adder(self, routes: FixedRoutes, start: int = 0) -> Adder:
        """Return `add` for these routes, which may be faster. It lasts until a slot changes.

        It takes the output and the bias of a fused layer, whose columns from `start` are ours.
        """
        ours = slice(start, start + self.outputs)
        return lambda y, x, bias: self.add(
            y[:, ours], x, routes.tensors, None if bias is None else bias[ours]
        )

    def add(
        self,
        y: Tensor,
        x: Tensor,
        routes: SlotRoutes,
        bias: Tensor | None = None,
        shifts: Tensor | None = None,
    ) -> Tensor:
        """Add the deltas' products with `x` [tokens, inputs] to `y` [tokens, outputs] in place.

        `y` is the centre's output, and may be some columns of a wider tensor. It is returned. If it
        includes a `bias` [outputs], give that too, since a whole tensor replaces only the weight.
        `shifts` [routes, outputs] is what each route adds to the bias.
        """
        self._check(y, (len(y), self.outputs))
        self._check(x, (len(y), self.inputs))
        if bias is not None:
            self._check(bias, (self.outputs,))
        if shifts is not None:
            self._check(shifts := shifts.contiguous(), (len(routes.slots), self.outputs))
        if len(y):
            self._add(y, x, routes, routes.segment_length(len(y), self.device), bias, shifts)
        return y

    def add_rows(self, y: Tensor, ids: Tensor, routes: SlotRoutes) -> Tensor:
        """Add the deltas' rows `ids` [tokens] to the centre's, `y` [tokens, inputs], in place.

        This is an embedding whose table is [outputs, inputs], so a tied head can share the bank. A
        token whose id is outside the table is left as it is.
        """
        if self.transposed:
            raise ValueError("An embedding is never transposed.")
        self._check(y, (len(y), self.inputs))
        self._check(ids, (len(y),))
        if len(y):
            self._add_rows(y, ids, routes, routes.segment_length(len(y), self.device))
        return y

    def _check(self, tensor: Tensor, shape: tuple[int, ...]) -> None:
        is_dense = not tensor.numel() or shape[-1] == 1 or tensor.stride(-1) == 1
        if tensor.shape != shape or tensor.device != self.device or not is_dense:
            raise ValueError(
                f"A bank on {self.device} needs {list(shape)} with a contiguous last axis, but got "
                f"{list(tensor.shape)} on {tensor.device} with strides {tensor.stride()}."
            )

    @abstractmethod
    def _put(self, slot: int, delta: Any | None) -> None: ...

    @abstractmethod
    def _add(
        self,
        y: Tensor,
        x: Tensor,
        routes: SlotRoutes,
        segment_length: int,
        bias: Tensor | None,
        shifts: Tensor | None,
    ) -> None: ...

    @abstractmethod
    def _add_rows(
        self, y: Tensor, ids: Tensor, routes: SlotRoutes, segment_length: int
    ) -> None: ...
