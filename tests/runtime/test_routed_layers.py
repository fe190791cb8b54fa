"""A model applies every encoding as its stock experts do, with and without the kernels."""

import gc
import weakref

import pytest
import torch
from oracles import MIXED, NAMES, assert_rows_match, batch, close, load
from packed_merges import PACKED, relative_error, step_logits

from mediator_hf.runtime import products, route_context

pytest_plugins = ["merge_fixtures"]
# This is the one name for the cache that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
@pytest.mark.parametrize("encoding", PACKED)
def test_an_encoding_on_every_tensor_of_a_model(packed, encoding, family, monkeypatch):
    folder, experts = packed(encoding, family)
    model, routes = load(folder, fast_kernels=False), ("math", MIXED[1], MIXED)
    with monkeypatch.context() as shipped_code_alone:
        shipped_code_alone.setenv("MEDIATOR_KERNELS", "0")
        assert_rows_match(model, experts)
        base, *exact = (step_logits(model, route) for route in ("base", *routes))
    model.config.fast_kernels = True
    # The tiny grids are too narrow for the CPU kernel, and torch's 4-bit one rounds.
    if encoding != "grid" and (encoding != "int4" or products.installed_kernels().cpu.kernel()):
        assert_rows_match(model, experts)
    for route, expected in zip(routes, exact, strict=True):
        assert (step_logits(model, route) - expected).norm() < 0.03 * (expected - base).norm()


@pytest.mark.parametrize("encoding", PACKED)
def test_in_the_shipped_code_only_generate_rounds(packed, encoding, shipped_code_alone):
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


def test_torchs_int4_kernel_is_optional(packed, monkeypatch, shipped_code_alone):
    folder, _ = packed("int4")
    expected = step_logits(load(folder, fast_kernels=False), "math")
    if products.int4_matrix_works(torch.device("cpu"), 64):
        assert not torch.equal(step_logits(load(folder), "math"), expected)
    monkeypatch.setattr(products, "int4_matrix_works", lambda *_: False)
    close(step_logits(load(folder), "math"), expected, 1e-5)


@pytest.mark.parametrize("encoding", PACKED)
def test_evicted_products_are_rebuilt(packed, encoding, monkeypatch, shipped_code_alone):
    monkeypatch.setattr(route_context, "PRODUCT_CACHE_SHARE", 1e-6)
    model = load(packed(encoding)[0])
    first = [step_logits(model, name) for name in NAMES]
    assert len(model.delta_caches.products) == 1
    assert all(map(torch.equal, first, [step_logits(model, name) for name in NAMES]))


def test_products_are_kept_while_there_is_room(packed, monkeypatch, shipped_code_alone):
    monkeypatch.setattr(route_context, "PRODUCT_CACHE_SHARE", 10)
    model = load(packed("factors")[0])
    first = [step_logits(model, name) for name in NAMES]
    monkeypatch.setattr(products, "low_rank_product", None)
    assert all(map(torch.equal, first, [step_logits(model, name) for name in NAMES]))


def test_the_experts_in_use_take_no_room_from_recent_ones():
    caches = route_context.RecentCaches()

    def use(expert, nbytes):
        taken = caches.take([expert], lambda others: sum(cache.nbytes for cache in others) > 50)
        taken[expert].nbytes = nbytes
        return list(caches)

    use("heavy", 49)
    assert use("light", 6) == use("light", 6) == ["heavy", "light"]
    assert use("third", 6) == ["light", "third"]


@pytest.mark.parametrize("kernels", ["0", "1"], ids=["shipped", "package"])
@pytest.mark.parametrize(
    ("encoding", "family"), [("int4", "mixtral"), *((encoding, "llama") for encoding in PACKED)]
)
def test_what_is_derived_from_an_expert_goes_with_it(
    packed, encoding, family, kernels, monkeypatch
):
    monkeypatch.setenv("MEDIATOR_KERNELS", kernels)
    monkeypatch.setattr(route_context, "PRODUCT_CACHE_SHARE", 10)
    model = load(packed(encoding, family)[0], fold_cache=int(kernels))
    expected = step_logits(model, "code")
    for route in ("math", MIXED):
        step_logits(model, route)
    math, code = (model.config.expert(name).id for name in ("math", "code"))
    buffers = [weakref.ref(buffer) for buffer in model.experts.get_submodule(math).buffers()]
    model.experts.set_submodule(math, model.experts.get_submodule(code))
    gc.collect()
    assert not any(buffer() is not None for buffer in buffers)
    assert torch.equal(step_logits(model, "math"), expected)


@pytest.mark.parametrize("encoding", PACKED)
def test_sixteen_bit_models_keep_their_deltas_as_stored(packed, encoding, monkeypatch):
    folder, _ = packed(encoding)
    exact, routes = load(folder), ("math", MIXED)
    expected = [step_logits(exact, route) for route in routes]
    for dtype in (torch.bfloat16, torch.float16):
        for model, kernels in ((load(folder, dtype=dtype), "1"), (load(folder).to(dtype), "0")):
            monkeypatch.setenv("MEDIATOR_KERNELS", kernels)
            close(model.experts.state_dict(), exact.experts.state_dict(), 0)
            for route, logits in zip(routes, expected, strict=True):
                assert relative_error(step_logits(model, route), logits) < 0.06
