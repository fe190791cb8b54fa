"""The paper recipe against stock models merged by hand from the published formulas."""

import copy
import json
import re
from itertools import combinations

import numpy as np
import pytest
import tiny
import torch
from oracles import NAMES, assert_rows_match, batch, close, ids, load, stock_experts

from mediator_hf import OptionError, merge
from mediator_hf.recipes.formulas import conflicted_layers, denoise, largest, sign_conflicts


def layer_of(name):
    found = re.search(r"\.(?:layers|h)\.(\d+)\.", name)
    return found and int(found[1])


def by_hand(models, layers=None):
    """Return each expert as the published method leaves it, and the conflict of each layer."""
    weights = {
        route: {name: value.detach().numpy() for name, value in model.named_parameters()}
        for route, model in models.items()
    }
    base = weights["base"]
    denoised = {name: [] for name in base}
    for name in base:
        for expert in NAMES:
            tau = weights[expert][name] - base[name]
            noise = (tau.mean() - tau.std() < tau) & (tau < tau.mean() + tau.std())
            denoised[name].append(np.where(noise, 0, tau))
    conflicts = []
    for layer in range(models["base"].config.num_hidden_layers):
        names = [name for name in base if layer_of(name) == layer]
        pairs = (pair for name in names for pair in combinations(denoised[name], 2))
        opposed = sum((first * second < 0).sum() for first, second in pairs)
        conflicts.append(opposed / sum(base[name].size for name in names))
    if layers is None:
        layers = np.flatnonzero(conflicts >= np.mean(conflicts) + np.std(conflicts)).tolist()
    merged = {route: copy.deepcopy(model) for route, model in models.items()}
    for route, model in merged.items():
        for name, parameter in model.named_parameters():
            if layer_of(name) in layers and ".mlp." in name:
                centre = np.mean([weights[expert][name] for expert in NAMES], axis=0)
                delta = (weights[route][name] - centre).ravel()
                delta[np.argsort(-abs(delta), kind="stable")[round(0.14 * delta.size) :]] = 0
                value = centre + delta.reshape(centre.shape)
            else:
                value = base[name] + np.mean(denoised[name], axis=0)
            parameter.data.copy_(torch.from_numpy(value))
    return merged, conflicts, layers


def routed_layers(model):
    config = model.config
    specs = (zip(config.tensor_names, expert.deltas, strict=True) for expert in config.experts)
    return sorted({layer_of(name) for pairs in specs for name, spec in pairs if spec})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_layers_listed_by_hand(family, tiny_pool, tiny_merge):
    model = load(tiny_merge("paper", family, routed_layers=(0, 2), prompts=None))
    assert routed_layers(model) == [0, 2]
    assert_rows_match(model, by_hand(stock_experts(tiny_pool(family)), [0, 2])[0])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_layer_in_conflict_is_routed(family, tmp_path, no_self_check):
    base = tiny.base_model(family)
    models = {name: tiny.fine_tuned(base, name) for name in NAMES} | {"base": base}
    for name, parameter in models["code"].named_parameters():
        if layer_of(name) == 1:
            change = models["math"].get_parameter(name) - base.get_parameter(name)
            parameter.data.copy_(base.get_parameter(name) - 0.8 * change)
    paths = {name: tiny.save(model, tmp_path / name) for name, model in models.items()}
    report = merge(base=paths.pop("base"), experts=paths, recipe="paper", out=tmp_path / "merged")
    expected, conflicts, layers = by_hand(models)
    model = load(tmp_path / "merged")
    assert routed_layers(model) == layers == [1]
    assert [layer.conflict for layer in report.layers] == pytest.approx(conflicts, abs=1e-4)
    assert_rows_match(model, expected)


def test_a_merge_that_routes_no_layer_says_so(tiny_pool, tmp_path, no_self_check):
    pool = tiny_pool("llama")
    assert by_hand(stock_experts(pool))[2] == []
    report = merge(base=pool.base, experts=pool.experts, recipe="paper", out=tmp_path / "merged")
    assert any("No layer is routed" in warning for warning in report.warnings)


def test_a_layer_that_does_not_exist_is_refused(tiny_merge):
    with pytest.raises(OptionError, match="3 is not a layer"):
        tiny_merge("paper", routed_layers=(3,))


def test_the_router_is_the_published_one(tiny_merge):
    folder = tiny_merge("paper")
    model = load(folder)
    assert model.route(**batch()).leaders == list(NAMES)
    assert json.loads((folder / "config.json").read_text())["temperature"] == 1.5
    prompt, router, seen = ids("12+3 (){};"), model.router, []
    layers = model.backbone.model.layers
    hook = layers[-1].register_forward_hook(lambda layer, args, output: seen.append(output))
    with torch.no_grad():
        model.backbone(prompt)
    hook.remove()
    hidden = (router.hidden_weight @ seen[0][0].mean(0) + router.hidden_bias).relu()
    logits = router.output_weight @ hidden + router.output_bias
    route, top = model.route(prompt), logits.topk(2)
    assert len(hidden) == 1280
    close(route.probabilities[0, :3], logits.softmax(0))
    close(route.weights[0, top.indices], (top.values / 1.5).softmax(0))


def test_an_unsure_router_falls_back_to_the_base(paper_model):
    model = copy.deepcopy(paper_model)
    model.router.output_weight.zero_()
    for probabilities, leader in (([0.49, 0.41, 0.1], "base"), ([0.51, 0.39, 0.1], "math")):
        model.router.output_bias.copy_(torch.tensor(probabilities).log())
        assert model.route(ids("a")).leaders == [leader]


def test_formulas_on_cases_worked_out_by_hand():
    assert denoise(torch.tensor([1.0, 4, 5, 6, 9])).tolist() == [1, 0, 0, 0, 9]
    assert sign_conflicts(torch.tensor([[1.0, 1, 0], [-1, 1, -1], [-2, 0, 3]])) == 3
    assert conflicted_layers([0.1, 0.1, 0.1, 0.5]) == [3]
    assert conflicted_layers([0.3, 0.1]) == [0]
    assert largest(torch.tensor([2.0, 1, 2, 2]), 0.5).tolist() == [True, False, True, False]
