"""Routes: what callers may pass, what the router returns, and prompts at the edges."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import GREEDY, PROMPTS, batch, close, ids, load, shares

from mediator_hf import Route, RouteError
from mediator_hf.runtime.routes import resolve_route
from mediator_hf.runtime.token_router import top_k_blend

EXPERTS = ["math", "code", "qa", "base"]
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def config_of(names):
    return SimpleNamespace(expert_names=names, fallback="base", fallback_blend=None, new_topics=[])


@pytest.fixture(params=["lossless_model", "paper_model"])
def model(request):
    return request.getfixturevalue(request.param)


@quick
@given(
    st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=8),
    st.integers(1, 10),
    st.floats(1e-30, 1e30),
)
def test_top_k_blend_is_a_softmax_over_the_top_k(logits, top_k, temperature):
    weights = top_k_blend(torch.tensor([logits]), top_k, temperature)[0].tolist()
    top = sorted(logits, reverse=True)[:top_k]
    powers = [math.exp((logit - top[0]) / temperature) for logit in top]
    expected = [power / sum(powers) for power in powers] + [0] * (len(logits) - len(top))
    ranked = sorted(zip(logits, weights, strict=True), reverse=True)
    assert [weight for _, weight in ranked] == pytest.approx(expected, abs=1e-6)


@quick
@given(
    st.lists(
        st.sampled_from(EXPERTS)
        | st.dictionaries(st.sampled_from(EXPERTS), st.floats(1e-6, 1e6), min_size=1),
        min_size=1,
        max_size=4,
    )
)
def test_a_requested_route_keeps_its_proportions(rows):
    route = resolve_route(rows, config_of(EXPERTS), len(rows))
    for index, row in enumerate(rows):
        asked = {row: 1} if isinstance(row, str) else row
        expected = {name: asked.get(name, 0) / sum(asked.values()) for name in EXPERTS}
        assert shares(route, index) == pytest.approx(expected)
        assert torch.equal(
            resolve_route(row, config_of(EXPERTS), 2).weights, route.weights[[index, index]]
        )
    # A Route is read by name, whatever the order of its columns.
    close(
        resolve_route(route, config_of(EXPERTS[::-1]), len(rows)).weights,
        route.weights.flip(1),
        1e-6,
    )


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("maths", "Unknown expert 'maths'. The experts are: math, code, qa, base"),
        ("", "Unknown expert"),
        ({}, "above 0"),
        ({"math": 0}, "above 0"),
        ({"math": -1, "qa": 2}, "from 0 up"),
        ({"math": math.nan}, "from 0 up"),
        ({"math": math.inf}, "from 0 up"),
        ({"math": "1"}, "from 0 up"),
        (0, "must be an expert's name"),
        (torch.ones(3, 4), "must be an expert's name"),
        (["math", None, "qa"], "must be an expert's name"),
        (["math", "qa"], "2 rows, but the batch has 3"),
        ([], "0 rows"),
        (Route(EXPERTS, torch.ones(4), [0]), "with the shape"),
        (Route(EXPERTS, [[1, 0, 0, 0]], [0]), "must be a tensor"),
        (Route(EXPERTS, torch.ones(1, 3, 4), [0]), r"\[rows, 4, len.names.\] to differ by layer"),
        (Route(EXPERTS, torch.full((1, 4), math.nan), [0]), "must be finite"),
        (Route(EXPERTS, torch.ones(1, 4).double() * 1e300, [0]), "must be finite"),
        (Route(EXPERTS, torch.ones(1, 4), torch.tensor(0)), "an index into its names"),
        (Route(EXPERTS, torch.ones(1, 4), [4]), "an index into its names"),
        (Route(EXPERTS, torch.ones(1, 4), ["math"]), "an index into its names"),
        (Route(EXPERTS, torch.ones(3, 4), [0]), "an index into its names"),
        (Route(["math", "law"], torch.ones(1, 2), [0]), "Unknown expert 'law'"),
        (Route(["math", "math"], torch.ones(1, 2), [0]), "names an expert twice"),
    ],
)
def test_a_bad_route_is_refused(lossless_model, route, message):
    for call in (lossless_model, lossless_model.generate):
        with pytest.raises(RouteError, match=message):
            call(**batch(), route=route)


@pytest.mark.parametrize(
    "setting",
    [
        *({"top_k": value} for value in (0, -1, 1.5, "2", None)),
        *({"temperature": value} for value in (0, -1, math.nan, math.inf, "1", None)),
    ],
    ids=str,
)
def test_a_bad_router_setting_is_refused(tiny_merge, paper_model, monkeypatch, setting):
    ((name, value),) = setting.items()
    with pytest.raises(RouteError, match=f"{name} must be"):
        load(tiny_merge("paper"), **setting)
    monkeypatch.setattr(paper_model.config, name, value)
    with pytest.raises(RouteError, match=f"{name} must be"):
        paper_model.route(ids("a"))


def test_top_k_and_temperature_shape_the_blend(paper_model):
    model = copy.deepcopy(paper_model)
    for top_k, temperature, used in ((1, 1.5, 1), (2, 1e-9, 1), (2, 5.0, 2), (99, 5.0, 3)):
        model.config.top_k, model.config.temperature = top_k, temperature
        assert model.route(**batch()).weights.count_nonzero(1).tolist() == [used] * 3


def test_a_route_ignores_padding_and_neighbours(model):
    alone = torch.cat([model.route(ids(prompt)).weights for prompt in PROMPTS])
    close(alone.sum(1), torch.ones(3))
    for side in ("left", "right"):
        inputs = batch(side=side)
        assert torch.equal(model.route(**inputs).weights, alone)
        assert torch.equal(model.route(inputs["input_ids"]).weights, alone)


def test_an_empty_prompt(model):
    for call in (model, model.generate):
        with pytest.raises(RouteError, match="The prompt is empty"):
            call(**batch([""]))
    assert model.route(**batch(["", PROMPTS[0]])).leaders[0] == "base"
    from_start = model.generate(torch.tensor([[0]]), route="base", **GREEDY)
    assert torch.equal(model.generate(**GREEDY), from_start)


@pytest.mark.parametrize("token", [0, 1, 40])
def test_a_one_token_prompt(model, token):
    prompt = torch.tensor([[token]])
    route = model.route(prompt)
    close(route.weights.sum(), torch.tensor(1.0))
    close(model(prompt).logits, model(prompt, route=route).logits)


def test_a_prompt_past_the_window_is_routed_by_its_end(paper_model):
    model = paper_model
    window = model.config.router["window"]
    ending = ids(PROMPTS[0] * 60)[:, -window:]
    assert ending.shape[1] == window
    long = torch.cat([ids(PROMPTS[1] * 100), ending], 1)
    assert torch.equal(model.route(long).weights, model.route(ending).weights)


@pytest.mark.parametrize("prompt", [[[5, 6]], "text", torch.tensor([5, 6])], ids=repr)
def test_ids_of_the_wrong_kind_are_refused(paper_model, prompt):
    for call in (paper_model, paper_model.generate, paper_model.route):
        with pytest.raises(RouteError, match=r"\[batch, tokens\]"):
            call(prompt)


def test_a_mask_that_cannot_be_routed_on_is_refused(paper_model):
    for mask in (torch.ones(1, 1, 3, 3), torch.ones(1, 2), torch.ones(2, 3)):
        with pytest.raises(RouteError, match="attention_mask"):
            paper_model.route(torch.tensor([[5, 6, 7]]), mask)


def test_without_a_router_generation_asks_for_a_route(tiny_merge):
    model = load(tiny_merge("paper", "llama", routed_layers=(0, 2), prompts=None))
    with pytest.raises(RouteError, match="Pass route= with one of: math, code, qa, base"):
        model.generate(**batch())
