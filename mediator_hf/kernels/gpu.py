"""Apply a bank of deltas on a GPU in two launches, which never make the host wait.

The kernels are written in Triton, which torch's CUDA builds bring along on Linux.
"""

import functools
import importlib
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from transformers.utils import logging

from . import table
from .bank import DeltaBank
from .slot_routes import SlotRoutes

# A pass of up to this many tokens is a decoding step, which has too few to fill a GPU unless its
# sums are split. A longer pass has enough, and would need much memory for the parts.
MOST_DECODING_TOKENS = 256
# These are a program's tokens, outputs and inner block.
DECODING_BLOCKS, PROMPT_BLOCKS = (16, table.ROWS_A_PROGRAM, 64), (64, 64, 32)
# These are the columns and the inner block of a program that looks up a row.
ROW_BLOCKS = 128, 16
# With fewer warps, the larger blocks do not fit in registers.
WARPS = 8
# Each power of two of terms is compiled apart, and most routes have no more than this.
FEWEST_TERMS = 4
# Once a launch has failed, none is tried again.
failed = False


class LaunchError(RuntimeError):
    """Triton cannot run its kernels on this machine. The output has not been changed."""


@functools.cache
def triton_kernels() -> Any:
    """Return the module of the kernels, or None without Triton. A CPU never has to import it."""
    try:
        return importlib.import_module(".triton_kernels", __package__)
    except ImportError:
        return None


def kernel_takes(x: Tensor) -> bool:
    """Return whether Triton can read `x`, of which no gradient may be wanted."""
    plain = x.is_cuda and x.dtype in table.FLOAT_FORMS and not x.requires_grad
    # A tracer sees only torch's operations.
    watched = torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return plain and not (watched or failed) and triton_kernels() is not None


def launch(name: str, grid: tuple[int, ...], device: torch.device, *arguments: Any) -> None:
    """Run a kernel, or raise LaunchError. The first failure is logged."""
    global failed
    if failed:
        raise LaunchError("An earlier launch of a Triton kernel has failed.")
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            getattr(triton_kernels(), name)[grid](*arguments, num_warps=WARPS)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's and its compilers' errors share no base class.
        failed = True
        cause = f"Triton failed to launch, for which it needs a C compiler and Python.h. {error!r}"
        logging.get_logger("transformers").warning(f"Mediator will run more slowly here: {cause}")
        raise LaunchError(cause) from error


def blocks(size: int, block: int) -> int:
    return -(-size // block)


class GpuBank(DeltaBank):
    """A bank whose slots start with `entries`, and are rows of one table on the device.

    The table stays where it is, and the size of a launch depends only on shapes and on what has
    been reserved. So a CUDA graph of `add` follows later changes of the routes and of the slots.
    """

    def __init__(
        self,
        entries: Sequence[table.Entry | None],
        inputs: int,
        outputs: int,
        transposed: bool,
        device: torch.device,
    ) -> None:
        rows = [table.EMPTY_ROW if entry is None else entry.row for entry in entries]
        # `put` must be able to change the table outside inference mode.
        with torch.inference_mode(False):
            on_host = torch.tensor(rows, device="cpu").view(len(rows), table.FIELDS)
            self.table = on_host.to(device, non_blocking=True)
        super().__init__(inputs, outputs, transposed, self.table.device)
        self.entries = list(entries)
        # A decoding step needs `room` floats for each term of each token, and so many `programs`.
        self.largest_rank = self.room = self.programs = 0
        for row in rows:
            self._grow(row[table.KIND], row[table.WIDTH], row[table.SPLITS])

    def _grow(self, kind: int, width: int, splits: int) -> None:
        self.room = max(self.room, splits * width)
        self.programs = max(self.programs, splits * blocks(width, table.ROWS_A_PROGRAM))
        if kind == table.FACTORS:
            self.largest_rank = max(self.largest_rank, width)

    def reserve(self, delta: Any) -> None:
        super().reserve(delta)
        if not table.is_readable(delta):
            raise ValueError(f"The GPU's kernels cannot read a delta of {delta.spec}.")
        self._grow(*table.extent(delta, self.transposed))

    def reserve_any(self, max_rank: int) -> None:
        self._grow(table.GRID, self.outputs, table.splits(self.outputs, self.inputs))
        # A higher rank may be split less, and so need less room.
        for rank in range(1, max_rank + 1):
            self._grow(table.FACTORS, rank, table.splits(rank, self.inputs))

    def _put(self, slot: int, delta: Any | None) -> None:
        entry = None if delta is None else table.described(delta, self.transposed, self.device)
        row = torch.tensor(table.EMPTY_ROW if entry is None else entry.row, device="cpu")
        self.table[slot].copy_(row, non_blocking=True)
        self.entries[slot] = entry

    @torch.compiler.disable
    def _add(
        self,
        y: Tensor,
        x: Tensor,
        routes: SlotRoutes,
        segment_length: int,
        bias: Tensor | None,
        shifts: Tensor | None,
    ) -> None:
        tokens, terms = x.shape[0], routes.slots.shape[1]
        decoding = tokens <= MOST_DECODING_TOKENS
        token_block, output_block, _ = sizes = DECODING_BLOCKS if decoding else PROMPT_BLOCKS
        room = self.room if decoding else self.largest_rank
        programs = self.programs if decoding else blocks(self.largest_rank, output_block)
        partials = torch.empty(tokens * terms * room, dtype=torch.float32, device=self.device)
        routed = self.table, len(self.entries), *routes, terms, segment_length
        shared = *routed, x, x.stride(0), tokens, self.inputs, partials, room
        constants = decoding, max(FEWEST_TERMS, 1 << (terms - 1).bit_length()), *sizes
        token_blocks = blocks(tokens, token_block)
        if programs and terms:
            slots_a_block = min(len(self.entries), terms * min(token_block, tokens))
            grid = token_blocks, programs, slots_a_block
            launch("shrink", grid, self.device, *shared, *constants)
        output = y, y.stride(0), self.outputs, bias, shifts
        output_grid = token_blocks, blocks(self.outputs, output_block)
        launch("expand", output_grid, self.device, *shared, *output, *constants)

    @torch.compiler.disable
    def _add_rows(self, y: Tensor, ids: Tensor, routes: SlotRoutes, segment_length: int) -> None:
        routed = self.table, len(self.entries), *routes, routes.slots.shape[1], segment_length
        looked_up = ids, self.outputs, y, y.stride(0), self.inputs
        grid = len(y), blocks(self.inputs, ROW_BLOCKS[0])
        launch("add_rows", grid, self.device, *routed, *looked_up, *ROW_BLOCKS)
