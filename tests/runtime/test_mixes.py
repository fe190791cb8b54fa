"""A tuned topic is answered by its mix, as a stock model with those weights would answer."""

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mixes import BY_LAYER, stock_mix, with_mixes
from oracles import GREEDY, batch, close, ids, load, stock_experts

from mediator_hf import RepositoryError, RouteError

PROMPTS = [tiny.prompts(name, 1, seed=7)[0] for name in ("math", "code", "qa")]
FALLBACK_MIX = {"lead": "qa", "coefficients": {"code": 0.8}}


@pytest.fixture(scope="module")
def folder(tiny_merge, tmp_path_factory):
    place = tmp_path_factory.mktemp("mixes") / "merged"
    return with_mixes(tiny_merge("lossless"), place, math=BY_LAYER, base=FALLBACK_MIX)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def stock(tiny_pool):
    return stock_experts(tiny_pool("llama"))


def test_a_coefficient_multiplies_the_experts_difference_from_the_base(folder, stock):
    model, number = load(folder).requires_grad_(False), st.floats(-1, 1.5, width=32)
    coefficient = number | st.lists(number, min_size=4, max_size=4)

    @settings(max_examples=10, derandomize=True, deadline=None)
    @given(st.dictionaries(st.sampled_from(["math", "code", "qa"]), coefficient))
    def check(coefficients):
        model.config.mixes["code"] = {"lead": "code", "coefficients": coefficients}
        expected = stock_mix(stock, coefficients)(ids(PROMPTS[1])).logits
        close(model(ids(PROMPTS[1]), route="topic:code").logits, expected, 1e-3)

    check()


def test_the_router_gives_a_tuned_topic_its_mix_and_leaves_the_others(model, lossless_model, stock):
    route, before = model.route(**batch(PROMPTS)), lossless_model.route(**batch(PROMPTS))
    assert route.topics == route.leaders == ["math", "code", "qa"]
    assert route.confidences == before.confidences
    assert torch.equal(route.select([1, 2]).coefficients, before.select([1, 2]).coefficients)
    expected = stock_mix(stock, BY_LAYER["coefficients"]).generate(ids(PROMPTS[0]), **GREEDY)
    assert model.generate(**batch(PROMPTS), **GREEDY)[0, -6:].equal(expected[0, -6:])


def test_an_experts_name_still_gives_exactly_that_expert(model, lossless_model):
    for name in ("math", "base", "topic:code"):
        expected = lossless_model(ids(PROMPTS[0]), route=name.removeprefix("topic:")).logits
        assert torch.equal(model(ids(PROMPTS[0]), route=name).logits, expected)


def test_the_fallback_has_a_mix_unless_the_caller_sets_a_blend(folder, model, stock):
    close(
        model(ids("a"), route="topic:base").logits, stock_mix(stock, {"code": 0.8})(ids("a")).logits
    )
    unplaced = model.route(ids(" "))
    assert (unplaced.topics, unplaced.leaders) == (["base"], ["qa"])
    assert load(folder, fallback_blend={"code": 1}).route(ids(" ")).weights.tolist() == [
        [0, 1, 0, 0]
    ]


def test_a_mix_can_be_kept_folded(folder, model):
    folding = load(folder, fold_cache=1).requires_grad_(False)
    for route in ("topic:math", "topic:base", "topic:math"):
        close(
            folding(ids(PROMPTS[0]), route=route).logits, model(ids(PROMPTS[0]), route=route).logits
        )
    [cache] = folding.delta_caches.folds.values()
    assert cache.nbytes > 0


def test_an_unknown_topic_is_named(model):
    with pytest.raises(
        RouteError, match=r"Unknown topic 'law'\. The topics are: math, code, qa, base"
    ):
        model(ids("a"), route="topic:law")


@pytest.mark.parametrize(
    ("mixes", "cause"),
    [
        ({"math": BY_LAYER | {"lead": "gone"}}, "names an expert"),
        ({"math": {"lead": "math", "coefficients": {"base": 1.0}}}, "names an expert"),
        ({"math": {"lead": "math", "coefficients": {"qa": [1.0, 2.0]}}}, "must have 4 numbers"),
        ({"math": {"lead": "math", "coefficients": {"qa": float("nan")}}}, "finite"),
        ({"../x": BY_LAYER}, "pattern"),
    ],
)
def test_an_impossible_mix_is_refused(tiny_merge, tmp_path, mixes, cause):
    with pytest.raises(RepositoryError, match=f"mixes.*{cause}"):
        load(with_mixes(tiny_merge("lossless"), tmp_path / "bad", **mixes))
