"""Describe a delta to the Triton kernels, as one row of a table of integers on the device.

A row says where the stored tensors are and how to read them, so one compiled kernel serves every
encoding, size and orientation. A delta is recognised by its `encoding`, since trust_remote_code
makes other copies of its class.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The kinds of delta. FACTORS has two matrices, `first` [rank, inputs] and `second` [rank, outputs].
# The others have only `first` [outputs, inputs], which for WHOLE takes the centre's place.
EMPTY, FACTORS, GRID, WHOLE, SPARSE = range(5)
KINDS = {"factors": FACTORS, "int4": FACTORS, "grid": GRID, "whole": WHOLE, "sparse": SPARSE}
# The forms of stored numbers. That of codes is their bits: 1, 2 or 4.
ONES, EXPONENTS, FLOAT16, BFLOAT16, FLOAT32 = 0, 5, 6, 7, 8
FLOAT_FORMS = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16, torch.float32: FLOAT32}

# Numbers are an ADDRESS and a FORM. An axis is the numbers that scale it, a PERIOD and a STRIDE:
# index i lies i % PERIOD * STRIDE elements on, and in plane i // PERIOD if those are packed bytes.
ADDRESS, FORM, PERIOD, STRIDE = range(4)
# A matrix is its numbers and its two axes.
ROWS, COLUMNS, MATRIX_FIELDS = 2, 6, 10
# WIDTH is the number of rows of `first`, and SPLITS that of the parts into which a decoding step
# cuts their sums. A sparse matrix has its rows' STARTS among its numbers, and their PLACES in them.
KIND, WIDTH, SPLITS, STARTS, PLACES, FIRST = range(6)
SECOND, FIELDS = FIRST + MATRIX_FIELDS, FIRST + 2 * MATRIX_FIELDS
EMPTY_ROW = [EMPTY, 0, 1, *[0] * (FIELDS - 3)]

# In a decoding step a program takes this many rows of `first`. Sums are split until a delta has
# about enough programs to fill a GPU, or each has few inputs left.
ROWS_A_PROGRAM, ENOUGH_PROGRAMS, MOST_SPLITS, FEWEST_INPUTS = 32, 512, 8, 128


class Entry(NamedTuple):
    """A delta's `row` of the table, and the `tensors` to which it points.

    `nbytes` counts those that are not the delta's own.
    """

    row: list[int]
    tensors: list[Tensor]
    nbytes: int


def is_readable(delta: Any) -> bool:
    """Return whether the kernels know a delta's encoding and dtypes, and int32 can index it."""
    floats = (buffer.dtype for buffer in delta.buffers() if buffer.is_floating_point())
    is_small = all(buffer.numel() < 2**31 for buffer in delta.buffers())
    return delta.encoding in KINDS and is_small and all(dtype in FLOAT_FORMS for dtype in floats)


def extent(delta: Any, transposed: bool) -> tuple[int, int, int]:
    """Return a delta's KIND, WIDTH and SPLITS. No batch changes them, so none changes a sum."""
    inputs, outputs = (delta.height, delta.width) if transposed else (delta.width, delta.height)
    kind = KINDS[delta.encoding]
    width = delta.size if kind == FACTORS else outputs
    return kind, width, splits(width, inputs)


def splits(width: int, inputs: int) -> int:
    """Return the parts into which a decoding step cuts the sums of `width` rows."""
    wanted = ENOUGH_PROGRAMS * ROWS_A_PROGRAM // max(width, 1)
    return max(1, min(wanted, MOST_SPLITS, inputs // FEWEST_INPUTS))


def kept_bytes(delta: Any) -> int | None:
    """Return the most bytes that `described` adds to a delta that is on the device already."""
    if not is_readable(delta):
        return None
    if delta.encoding != "sparse":
        return 0
    # A tied weight may be read in both orientations, and one of them needs the values reordered.
    return 8 * delta.size + 4 * (delta.height + delta.width + 2) + delta.values.nbytes


def numbers(tensor: Tensor | None, bits: int = 0) -> list[int]:
    if tensor is None:
        return [0, ONES]
    return [tensor.data_ptr(), bits or FLOAT_FORMS.get(tensor.dtype, EXPONENTS)]


def matrix(
    stored: Tensor,
    bits: int = 0,
    row_scales: Tensor | None = None,
    column_scales: Tensor | None = None,
    transposed: bool = False,
) -> list[int]:
    """Return the fields of a `stored` matrix, or its transpose. It holds floats unless `bits`."""
    axes = zip((row_scales, column_scales), stored.shape, stored.stride(), strict=True)
    rows, columns = ([*numbers(scales), max(period, 1), stride] for scales, period, stride in axes)
    return numbers(stored, bits) + (columns + rows if transposed else rows + columns)


def sparse_rows(delta: Any, transposed: bool) -> list[Tensor]:
    """Return the STARTS and PLACES of a sparse delta as [outputs, inputs], and its values."""
    rows, columns = delta.positions(delta.counts, delta.offsets)
    if not transposed:
        return [delta.row_starts().int(), columns.int(), delta.values]
    columns, order = columns.sort(stable=True)
    every = torch.arange(delta.width + 1, dtype=columns.dtype, device=columns.device)
    return [torch.searchsorted(columns, every).int(), rows[order].int(), delta.values[order]]


def described(delta: Any, transposed: bool, device: torch.device) -> Entry | None:
    """Return a delta's entry on `device`, or None if the kernels cannot read it.

    A `transposed` layer, such as Conv1D, stores its weight as [inputs, outputs].
    """
    if not is_readable(delta):
        return None
    here = delta.copy_to(device)
    tensors, sparse, second = list(here.buffers()), [0, 0], [0] * MATRIX_FIELDS
    if delta.encoding == "factors":
        left, right = matrix(here.left, transposed=True), matrix(here.right)
        first, second = (left, right) if transposed else (right, left)
    elif delta.encoding == "int4":
        sides = zip(
            (here.left, here.right), here.exponents.split([here.height, here.width]), strict=True
        )
        (down, input_scales), (up, output_scales) = [*sides][:: 1 if transposed else -1]
        first = matrix(down, 4, here.strengths, input_scales)
        second = matrix(up, 4, None, output_scales)
    elif delta.encoding == "grid":
        first = matrix(here.codes, delta.size, here.steps, here.exponents, transposed)
    elif delta.encoding == "whole":
        first = matrix(here.tensor.view(delta.height, delta.width), transposed=transposed)
    else:
        starts, places, values = tensors = sparse_rows(here, transposed)
        sparse, first = [starts.data_ptr(), places.data_ptr()], matrix(values[None])
    stored = list(delta.buffers())
    nbytes = sum(each.nbytes for each in tensors if not any(each is other for other in stored))
    return Entry([*extent(delta, transposed), *sparse, *first, *second], tensors, nbytes)
