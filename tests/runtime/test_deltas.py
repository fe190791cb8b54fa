"""Each delta encoding is checked against its dense meaning, in every way that it is read."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import close, random_delta
from packed_merges import PACKED, relative_error

from mediator_hf.compression.encoders.sparse import pack_sparse
from mediator_hf.runtime.deltas import Delta, Whole
from mediator_hf.runtime.products import exact_product, int4_product, is_heavy

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
# These are odd lengths, the kernel's multiples, and both sides of a sparse block's edge.
lengths = st.sampled_from([1, 2, 3, 17, 32, 48, 64, 96, 254, 255, 256, 511])
seeds = st.integers(0, 1000)


def made(encoding, shape, seed, rank=5):
    """Return a delta, a centre, and the difference that the delta stands for."""
    torch.manual_seed(seed)
    centre = torch.randn(shape)
    if encoding == "whole":
        expert = torch.randn(shape)
        return Whole.of(expert), centre, expert - centre
    spec, stored, dense = random_delta(encoding, shape, seed, rank)
    return Delta.from_spec(spec, torch.Size(shape), **stored), centre, dense


@pytest.mark.parametrize("encoding", [*PACKED, "whole"])
@quick
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), seeds)
def test_dense_and_the_stored_layout(encoding, shape, seed):
    delta, centre, dense = made(encoding, tuple(shape), seed)
    blank = Delta.from_spec(delta.spec, centre.shape)
    blank.load_state_dict(delta.state_dict())
    close(blank.dense(centre), dense, 1e-6)
    assert blank.damage() is None


@pytest.mark.parametrize("encoding", [*PACKED, "whole"])
@quick
@given(
    lengths,
    lengths,
    st.sampled_from([1, 6, 41, 70]),
    st.booleans(),
    st.sampled_from([1, 2, 7]),
    seeds,
)
def test_products_and_lookups(encoding, height, width, rank, transposed, tokens, seed):
    delta, centre, dense = made(encoding, (height, width), seed, rank)
    x = torch.randn(tokens, height if transposed else width)
    # A tensor that is stored whole takes the centre's place.
    matrix = dense + centre if encoding == "whole" else dense
    expected = x @ (matrix if transposed else matrix.T)
    close(exact_product(delta, transposed, x).multiply(x), expected)
    if is_heavy(delta):
        # The 4-bit kernel works in bfloat16.
        assert relative_error(int4_product(delta, transposed, x).multiply(x), expected) < 0.03
    rows = torch.randint(height, (2, tokens))
    close(delta.lookup(rows, centre), dense[rows], 1e-5)
    start, stop = int(rows.min()), int(rows.max()) + 1
    close(delta.rows(start, stop).dense(centre[start:stop]), dense[start:stop], 1e-5)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_grid_that_is_unpacked_in_pieces(transposed):
    delta, _, dense = made("grid", (2100, 9), seed=0)
    matrix = dense if transposed else dense.T
    x = torch.randn(3, len(matrix))
    close(exact_product(delta, transposed, x).multiply(x), x @ matrix)


@quick
@given(st.integers(1, 4), lengths, st.sampled_from([0.0, 0.14, 1.0]), seeds)
def test_sparse_packing_keeps_exactly_the_chosen_entries(height, width, density, seed):
    torch.manual_seed(seed)
    difference, kept = torch.randn(height, width), torch.rand(height, width) < density
    delta = pack_sparse(difference, kept, torch.bfloat16)
    assert torch.equal(delta.dense(difference), (difference * kept).bfloat16().float())
    assert delta.damage() is None
