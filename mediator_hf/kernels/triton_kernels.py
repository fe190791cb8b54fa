# mypy: disable-error-code="no-untyped-def"
"""Add any mix of packed deltas to a layer's output on a GPU. gpu.py launches these kernels.

`shrink` multiplies the inputs by each delta's first matrix. `expand` adds up those results,
multiplies them by the second matrix if there is one, and adds them to the output. Both read each
token's route from tensors and each delta from the table of table.py, so the launches are the same
for any routes. Sums are in float32 and use no atomics, so they always run in one order.

Triton reads an annotation as part of a kernel's signature, so only the constants have one.
"""

import triton
import triton.language as tl

from . import table

# A kernel may read a global only if it is a constexpr.
EMPTY, FACTORS = tl.constexpr(table.EMPTY), tl.constexpr(table.FACTORS)
WHOLE, SPARSE = tl.constexpr(table.WHOLE), tl.constexpr(table.SPARSE)
ONES, EXPONENTS = tl.constexpr(table.ONES), tl.constexpr(table.EXPONENTS)
FLOAT16, BFLOAT16 = tl.constexpr(table.FLOAT16), tl.constexpr(table.BFLOAT16)
ADDRESS, FORM = tl.constexpr(table.ADDRESS), tl.constexpr(table.FORM)
PERIOD, STRIDE = tl.constexpr(table.PERIOD), tl.constexpr(table.STRIDE)
ROWS, COLUMNS = tl.constexpr(table.ROWS), tl.constexpr(table.COLUMNS)
KIND, WIDTH = tl.constexpr(table.KIND), tl.constexpr(table.WIDTH)
SPLITS, FIELDS = tl.constexpr(table.SPLITS), tl.constexpr(table.FIELDS)
STARTS, PLACES = tl.constexpr(table.STARTS), tl.constexpr(table.PLACES)
FIRST, SECOND = tl.constexpr(table.FIRST), tl.constexpr(table.SECOND)
# A channel's scale is stored as one byte e, which stands for 2 ** (-e / STEPS_PER_OCTAVE).
STEPS_PER_OCTAVE = tl.constexpr(8)
# Triton would compile a kernel again for each new alignment or divisor of these arguments.
VARYING = ("index", "slots", "coefficients", "terms", "slot_count", "segment_length")


@triton.jit
def integer(field):
    return tl.load(field).to(tl.int32)


@triton.jit
def pointer(field, dtype: tl.constexpr):
    return tl.load(field).to(tl.pointer_type(dtype))


@triton.jit
def read_floats(numbers, offsets, mask):
    """Return some of the floats that the fields at `numbers` describe, in float32."""
    form = integer(numbers + FORM)
    if form == BFLOAT16:
        values = tl.load(pointer(numbers, tl.bfloat16) + offsets, mask, 0.0).to(tl.float32)
    elif form == FLOAT16:
        values = tl.load(pointer(numbers, tl.float16) + offsets, mask, 0.0).to(tl.float32)
    else:
        values = tl.load(pointer(numbers, tl.float32) + offsets, mask, 0.0)
    return values


@triton.jit
def read_axis(axis, indices, size):
    """Return the offsets, planes and scales of some indices. Those from `size` up have scale 0."""
    inside, form, period = indices < size, integer(axis + FORM), integer(axis + PERIOD)
    if form == ONES:
        scales = tl.where(inside, 1.0, 0.0)
    elif form == EXPONENTS:
        exponents = tl.load(pointer(axis + ADDRESS, tl.uint8) + indices, inside, 0).to(tl.float32)
        scales = tl.where(inside, tl.exp2(exponents / -STEPS_PER_OCTAVE), 0.0)
    else:
        scales = read_floats(axis, indices, inside)
    return indices % period * integer(axis + STRIDE), indices // period, scales


@triton.jit
def read_tile(matrix, rows, height, columns, width):
    """Return the entries [rows, columns] of a matrix [height, width] in float32, and 0 outside."""
    row_offsets, row_planes, row_scales = read_axis(matrix + ROWS, rows, height)
    column_offsets, column_planes, column_scales = read_axis(matrix + COLUMNS, columns, width)
    offsets = row_offsets[:, None] + column_offsets[None, :]
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    form = integer(matrix + FORM)
    if form < EXPONENTS:
        packed = tl.load(pointer(matrix + ADDRESS, tl.uint8) + offsets, inside, 0).to(tl.int32)
        shifts = ((row_planes[:, None] + column_planes[None, :]) * form) & 7
        top = (1 << form) - 1
        values = ((packed >> shifts) & top).to(tl.float32) - top.to(tl.float32) * 0.5
    else:
        values = read_floats(matrix, offsets, inside)
    return values * row_scales[:, None] * column_scales[None, :]


@triton.jit
def add_product(sums, left, right, kind, dtype: tl.constexpr):
    """Return sums + left @ right, with the products in the model's `dtype`."""
    if dtype == tl.float32:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    elif dtype == tl.bfloat16:
        sums = tl.dot(left.to(dtype), right.to(dtype), sums)
    elif kind == FACTORS:
        # Small factors underflow in float16. TF32 has the same precision and a wider range.
        sums = tl.dot(left.to(tl.float32), right, sums)
    else:
        sums = tl.dot(left.to(dtype), right.to(dtype), sums)
    return sums


@triton.jit
def first_product(delta, x, uses, rows, inputs, split, splits, INNER: tl.constexpr):
    """Return one split's share [tokens, rows] of the product with a delta's first matrix.

    `x` points at each token's inputs, and only the tokens in `uses` are read.
    """
    kind, width = integer(delta + KIND), integer(delta + WIDTH)
    sums = tl.zeros((uses.shape[0], rows.shape[0]), tl.float32)
    if kind == SPARSE:
        starts, places = pointer(delta + STARTS, tl.int32), pointer(delta + PLACES, tl.int32)
        first = tl.load(starts + rows, rows < width, 0)
        counts = tl.load(starts + rows + 1, rows < width, 0) - first
        for number in range(split, tl.max(counts), splits):
            held = number < counts
            values = read_floats(delta + FIRST, first + number, held)
            columns = tl.load(places + first + number, held, 0)
            picked = tl.load(x[:, None] + columns[None, :], uses[:, None] & held[None, :], 0.0)
            sums += picked.to(tl.float32) * values[None, :]
    else:
        for start in range(split * INNER, inputs, splits * INNER):
            inner = start + tl.arange(0, INNER)
            mask = uses[:, None] & (inner < inputs)[None, :]
            block = tl.load(x[:, None] + inner[None, :], mask, 0.0)
            tile = read_tile(delta + FIRST, rows, width, inner, inputs)
            sums = add_product(sums, block, tl.trans(tile), kind, block.dtype)
    return sums


@triton.jit
def read_terms(route, slots, coefficients, terms, slot_count, TERMS: tl.constexpr):
    """Return the slots and coefficients [tokens, TERMS]. An unused term has slot `slot_count`."""
    term = tl.arange(0, TERMS)[None, :]
    offsets, mask = route[:, None] * terms + term, (route >= 0)[:, None] & (term < terms)
    found = tl.load(coefficients + offsets, mask, 0.0)
    return tl.where(found != 0, tl.load(slots + offsets, mask, 0).to(tl.int32), slot_count), found


@triton.jit
def next_slot(token_slots, slot, slot_count):
    """Return the lowest slot above `slot` that any of these tokens uses, or else `slot_count`."""
    return tl.min(tl.where(token_slots > slot, token_slots, slot_count))


@triton.jit
def term_of(token_slots, slot, TERMS: tl.constexpr):
    """Return whether each token uses a slot, and the number of its first term that does."""
    term = tl.min(tl.where(token_slots == slot, tl.arange(0, TERMS)[None, :], TERMS), axis=1)
    return term < TERMS, term


@triton.jit
def sum_of_splits(partials, uses, rows, width, splits):
    """Return the sums [tokens, rows] of what `shrink` wrote from each token's `partials` on."""
    sums = tl.zeros((uses.shape[0], rows.shape[0]), tl.float32)
    mask = uses[:, None] & (rows < width)[None, :]
    for split in range(splits):
        sums += tl.load(partials[:, None] + (split * width + rows)[None, :], mask, 0.0)
    return sums


@triton.jit(do_not_specialize=[*VARYING, "tokens", "room"])
def shrink(
    deltas, slot_count, index, slots, coefficients, terms, segment_length,
    x, x_stride, tokens, inputs, partials, room,
    DECODING: tl.constexpr, TERMS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Write `partials` [tokens, terms, room], each [splits, width], for the first matrices.

    A program takes a block of tokens, one split of a block of rows, and the n-th of the slots that
    those tokens use. Unless DECODING, sums are not split, and only factors have any work here.
    """
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    route = tl.load(index + token // segment_length, token < tokens, -1)
    token_slots, _ = read_terms(route, slots, coefficients, terms, slot_count, TERMS)
    slot = next_slot(token_slots, -1, slot_count)
    for _number in range(tl.program_id(2)):
        slot = next_slot(token_slots, slot, slot_count)
    if slot < slot_count:
        delta = deltas + slot * FIELDS
        width, splits = integer(delta + WIDTH), integer(delta + SPLITS)
        if not DECODING:
            width, splits = tl.where(integer(delta + KIND) == FACTORS, width, 0), 1
        first_row, split = tl.program_id(1) // splits * OUTPUTS, tl.program_id(1) % splits
        if first_row < width:
            uses, term = term_of(token_slots, slot, TERMS)
            rows = first_row + tl.arange(0, OUTPUTS)
            sums = first_product(
                delta, x + token * x_stride, uses, rows, inputs, split, splits, INNER
            )
            start = partials + (token * terms + term) * room + split * width
            tl.store(start[:, None] + rows[None, :], sums, uses[:, None] & (rows < width)[None, :])


@triton.jit(do_not_specialize=[*VARYING, "tokens", "room"])
def expand(
    deltas, slot_count, index, slots, coefficients, terms, segment_length,
    x, x_stride, tokens, inputs, partials, room,
    y, y_stride, outputs, bias, shifts,
    DECODING: tl.constexpr, TERMS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Add every delta's product, and its route's row of `shifts`, to one block of `y`."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    route = tl.load(index + token // segment_length, token < tokens, -1)
    token_slots, token_coefficients = read_terms(
        route, slots, coefficients, terms, slot_count, TERMS
    )
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    # This is the share of the centre's weight that whole tensors take the place of.
    replaced = tl.zeros((TOKENS,), tl.float32)
    slot = next_slot(token_slots, -1, slot_count)
    while slot < slot_count:
        delta = deltas + slot * FIELDS
        kind, width, splits = integer(delta + KIND), integer(delta + WIDTH), integer(delta + SPLITS)
        if not DECODING:
            splits = 1
        uses, term = term_of(token_slots, slot, TERMS)
        start = partials + (token * terms + term) * room
        change = tl.zeros((TOKENS, OUTPUTS), tl.float32)
        if kind == FACTORS:
            for first_component in range(0, width, INNER):
                components = first_component + tl.arange(0, INNER)
                inner = sum_of_splits(start, uses, components, width, splits)
                tile = read_tile(delta + SECOND, components, width, output, outputs)
                change = add_product(change, inner, tile, kind, x.dtype.element_ty)
        elif kind != EMPTY:
            if DECODING:
                change = sum_of_splits(start, uses, output, width, splits)
            else:
                change = first_product(
                    delta, x + token * x_stride, uses, output, inputs, 0, 1, INNER
                )
        coefficient = tl.sum(tl.where(token_slots == slot, token_coefficients, 0.0), axis=1)
        # A damaged delta times 0 could be NaN, which must not reach the other routes.
        total += tl.where(uses[:, None], change * coefficient[:, None], 0.0)
        replaced += tl.where(kind == WHOLE, coefficient, 0.0)
        slot = next_slot(token_slots, slot, slot_count)
    mask = (route >= 0)[:, None] & (output < outputs)[None, :]
    if bias is not None:
        total += replaced[:, None] * tl.load(bias + output, output < outputs, 0.0)[None, :]
    if shifts is not None:
        total += tl.load(shifts + route[:, None] * outputs + output[None, :], mask, 0.0)
    block = y + token[:, None] * y_stride + output[None, :]
    tl.store(block, tl.load(block, mask, 0.0) * (1 - replaced)[:, None] + total, mask)


@triton.jit(do_not_specialize=list(VARYING))
def add_rows(
    deltas, slot_count, index, slots, coefficients, terms, segment_length,
    ids, height, y, y_stride, width,
    BLOCK: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """Add one token's row of every delta [height, width] to a block of its embedding in `y`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    route, row = tl.load(index + token // segment_length), tl.load(ids + token)
    if (route >= 0) & (row >= 0) & (row < height):
        rows = row.to(tl.int32) + tl.arange(0, 1)
        block = y + token * y_stride + columns
        centre = tl.load(block, columns < width, 0.0).to(tl.float32)
        total, kept = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), 1.0, tl.float32)
        for term in range(terms):
            slot = tl.load(slots + route * terms + term)
            coefficient = tl.load(coefficients + route * terms + term)
            if (coefficient != 0) & (slot >= 0) & (slot < slot_count):
                delta = deltas + slot * FIELDS
                total += coefficient * row_of(delta, row, rows, height, columns, width, INNER)
                kept -= tl.where(integer(delta + KIND) == WHOLE, coefficient, 0.0)
        tl.store(block, centre * kept + total, columns < width)


@triton.jit
def row_of(delta, row, rows, height, columns, width, INNER: tl.constexpr):
    """Return some columns of one row of a delta [height, width]. `rows` holds only `row`."""
    kind, rank = integer(delta + KIND), integer(delta + WIDTH)
    found = tl.zeros((columns.shape[0],), tl.float32)
    if kind == FACTORS:
        for first_component in range(0, rank, INNER):
            components = first_component + tl.arange(0, INNER)
            left = read_tile(delta + SECOND, components, rank, rows, height)
            found += tl.sum(left * read_tile(delta + FIRST, components, rank, columns, width), 0)
    elif kind == SPARSE:
        starts, places = pointer(delta + STARTS, tl.int32), pointer(delta + PLACES, tl.int32)
        stop = tl.load(starts + row + 1)
        for first_entry in range(tl.load(starts + row), stop, INNER):
            entries = first_entry + tl.arange(0, INNER)
            values = read_floats(delta + FIRST, entries, entries < stop)
            matches = tl.load(places + entries, entries < stop, -1)[:, None] == columns[None, :]
            found += tl.sum(tl.where(matches, values[:, None], 0.0), 0)
    elif kind != EMPTY:
        found = tl.sum(read_tile(delta + FIRST, rows, height, columns, width), 0)
    return found
