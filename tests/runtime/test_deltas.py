"""Each delta encoding against its dense meaning, and each fast path against the plain one."""

import functools

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    GREEDY,
    MIXED,
    NAMES,
    assert_rows_match,
    batch,
    close,
    load,
    random_delta,
    stock_members,
    with_random_deltas,
)

from mediator_hf.compression.encoders.sparse import pack_sparse
from mediator_hf.runtime import cpu_kernel, deltas, experts
from mediator_hf.runtime.deltas import Delta, Whole

# The one name for the cache that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PACKED = ["sparse", "int4", "grid", "factors"]
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
# Odd lengths, the kernel's multiples, and both sides of a sparse block's edge.
lengths = st.sampled_from([1, 2, 3, 17, 32, 48, 64, 96, 254, 255, 256, 511])
seeds = st.integers(0, 1000)


def made(encoding, shape, seed, rank=5):
    """A delta, a centre, and the difference that the delta stands for."""
    torch.manual_seed(seed)
    centre = torch.randn(shape)
    if encoding == "whole":
        own = torch.randn(shape)
        return Whole.of(own), centre, own - centre
    spec, stored, dense = random_delta(encoding, shape, seed, rank)
    return Delta.from_spec(spec, torch.Size(shape), **stored), centre, dense


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-12))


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
    expected = x @ (dense if transposed else dense.T)
    # A tensor that is stored whole takes the centre's place.
    replaced = x @ (centre if transposed else centre.T) * (encoding == "whole")
    close(delta.product(transposed, x)(x), expected + replaced)
    if prepared := delta.decoding_product(transposed, x):
        # The 4-bit kernel works in bfloat16.
        tolerance = 0.03 if encoding in ("int4", "grid") else 1e-4
        assert relative_error(prepared[0](x), expected) < tolerance
    rows = torch.randint(height, (2, tokens))
    close(delta.lookup(rows, centre), dense[rows], 1e-5)
    start, stop = int(rows.min()), int(rows.max()) + 1
    close(delta.rows(start, stop).dense(centre[start:stop]), dense[start:stop], 1e-5)


@quick
@given(st.integers(1, 4), lengths, st.sampled_from([0.0, 0.14, 1.0]), seeds)
def test_sparse_packing_keeps_exactly_the_chosen_entries(height, width, density, seed):
    torch.manual_seed(seed)
    difference, kept = torch.randn(height, width), torch.rand(height, width) < density
    delta = pack_sparse(difference, kept, torch.bfloat16)
    assert torch.equal(delta.dense(difference), (difference * kept).bfloat16().float())
    assert delta.damage() is None


@pytest.fixture(scope="module")
def packed(tiny_merge, tmp_path_factory):
    @functools.cache
    def build(encoding, family="llama"):
        folder = tmp_path_factory.mktemp(encoding) / "merged"
        source = tiny_merge("lossless", family)
        return with_random_deltas(source, folder, encoding, tiny.base_model(family))

    return build


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(cpu_kernel, "kernel", lambda: None)


def step_logits(model, route):
    """The logits of one decoding step, on tokens that no rounding can change."""
    inputs = batch()["input_ids"][:, -8:]
    with torch.no_grad():
        cache = model(inputs[:, :-1], route=route, use_cache=True).past_key_values
        return model(inputs[:, -1:], past_key_values=cache).logits


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
@pytest.mark.parametrize("encoding", PACKED)
def test_an_encoding_on_every_tensor_of_a_model(packed, encoding, family):
    folder, members = packed(encoding, family)
    plain, fast = load(folder, fast_kernels=False), load(folder)
    assert_rows_match(plain, members)
    if cpu_kernel.kernel() and encoding != "grid":
        # The tiny grids are too narrow for it.
        assert_rows_match(fast, members)
    for route in ("math", MIXED[1], MIXED):
        expected = step_logits(plain, route)
        effect = (expected - step_logits(plain, "base")).norm()
        assert (step_logits(fast, route) - expected).norm() < 0.03 * effect


@pytest.mark.parametrize("encoding", PACKED)
def test_with_no_compiler_only_generate_rounds(packed, encoding, no_compiler):
    folder, _ = packed(encoding)
    plain, fast = load(folder, fast_kernels=False), load(folder)
    inputs, first = batch(), {"max_new_tokens": 1, "output_logits": True}
    options = inputs | first | {"return_dict_in_generate": True}
    [expected], [base], [found] = (
        model.generate(**options, route=route).logits
        for model, route in ((plain, MIXED), (plain, "base"), (fast, MIXED))
    )
    assert (found - expected).norm() < 0.03 * (expected - base).norm()
    close(fast(**inputs, route=MIXED).logits, plain(**inputs, route=MIXED).logits, 1e-4)


def test_torchs_int4_kernel_is_optional(packed, monkeypatch, no_compiler):
    folder, _ = packed("int4")
    expected = step_logits(load(folder, fast_kernels=False), "math")
    if deltas.int4_matrix_works():
        assert not torch.equal(step_logits(load(folder), "math"), expected)
    monkeypatch.setattr(deltas, "int4_matrix_works", lambda: False)
    close(step_logits(load(folder), "math"), expected, 1e-5)


@pytest.mark.parametrize("encoding", PACKED)
def test_folding_gives_the_same_model_and_is_bounded(packed, encoding):
    folder, members = packed(encoding)
    model = load(folder, fold_cache=2, fast_kernels=False)
    for _ in range(2):
        assert_rows_match(model, members, list(NAMES))
    assert_rows_match(model, members)
    folds = model.experts.folds.entries
    assert len(folds) == 2
    one_model = sum(parameter.nbytes for parameter in model.backbone.parameters())
    assert 0 < sum(t.nbytes for own in folds.values() for t in own.values()) <= 2 * one_model


def test_folded_weights_do_not_outlive_a_cast_or_new_weights(tiny_merge, tiny_pool, packed):
    folder, _ = packed("factors")
    model = load(folder, fold_cache=1)
    model.generate(**batch(), route="math", **GREEDY)
    model.double()
    close(step_logits(model, "math").float(), step_logits(load(folder), "math"))
    state = model.state_dict()
    model.load_state_dict({k: v * 0 if k.startswith("experts.") else v for k, v in state.items()})
    base = stock_members(tiny_pool("llama"))["base"]
    close(model(**batch(), route="math").logits.float(), base(**batch()).logits)


@pytest.mark.parametrize("encoding", PACKED)
def test_evicted_products_are_rebuilt(packed, encoding, monkeypatch, no_compiler):
    folder, _ = packed(encoding)
    monkeypatch.setattr(experts, "PRODUCT_CACHE_SHARE", 1e-6)
    model = load(folder)
    first = [step_logits(model, name) for name in NAMES]
    assert len(model.experts.products.entries) == 1
    assert all(map(torch.equal, first, [step_logits(model, name) for name in NAMES]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("encoding", PACKED)
def test_sixteen_bit_models_keep_their_deltas_as_stored(packed, encoding, dtype):
    folder, _ = packed(encoding)
    exact = load(folder)
    for model in (load(folder, dtype=dtype), load(folder).to(dtype)):
        close(model.experts.state_dict(), exact.experts.state_dict(), 0)
        for route in ("math", MIXED):
            assert relative_error(step_logits(model, route), step_logits(exact, route)) < 0.06
