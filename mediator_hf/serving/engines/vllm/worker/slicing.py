"""Cut from a packed delta the block that one worker holds under tensor parallelism.

No number is decoded or rounded again, so the workers' blocks are exactly the delta.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mediator_hf.compression.rounding import pack_planes, pack_positions
from mediator_hf.runtime.deltas import Delta, Factors, Grid, Int4Factors, Whole, unpack_planes
from mediator_hf.runtime.sparse_delta import Sparse

# These are a delta's size and its buffers.
Stored = tuple[int, dict[str, Tensor]]


def block(delta: Delta, rows: range, columns: range) -> Delta:
    """Return a block of a delta's matrix. Unless that is all of it, they share no memory."""
    if (len(rows), len(columns)) == (delta.height, delta.width):
        return delta
    delta = delta.rows(rows.start, rows.stop)
    size, changed = COLUMNS[delta.encoding](delta, slice(columns.start, columns.stop))
    stored = dict(delta.named_buffers()) | changed
    copies = {name: buffer.clone() for name, buffer in stored.items()}
    return type(delta)(torch.Size((len(rows), len(columns))), size, delta.dtype, **copies)


def _packed_columns(codes: Tensor, bits: int, width: int, columns: slice) -> Tensor:
    return pack_planes(unpack_planes(codes, bits, width)[:, columns], bits)


def _whole(delta: Whole, columns: slice) -> Stored:
    return 0, {"tensor": delta.tensor[:, columns]}


def _factors(delta: Factors, columns: slice) -> Stored:
    return delta.size, {"right": delta.right[:, columns]}


def _int4(delta: Int4Factors, columns: slice) -> Stored:
    of_rows, of_columns = delta.exponents.split([delta.height, delta.width])
    right = _packed_columns(delta.right, 4, delta.width, columns)
    return delta.size, {"right": right, "exponents": torch.cat([of_rows, of_columns[columns]])}


def _grid(delta: Grid, columns: slice) -> Stored:
    codes = _packed_columns(delta.codes, delta.size, delta.width, columns)
    return delta.size, {"codes": codes, "exponents": delta.exponents[columns]}


def _sparse(delta: Sparse, columns: slice) -> Stored:
    rows, places = delta.positions(delta.counts, delta.offsets)
    inside = (places >= columns.start) & (places < columns.stop)
    rows, places = rows[inside].long(), places[inside].long() - columns.start
    stored = pack_positions(rows, places, delta.height, columns.stop - columns.start)
    return len(rows), stored | {"values": delta.values[inside]}


COLUMNS: dict[str, Callable[[Any, slice], Stored]] = {
    Whole.encoding: _whole,
    Factors.encoding: _factors,
    Int4Factors.encoding: _int4,
    Grid.encoding: _grid,
    Sparse.encoding: _sparse,
}
