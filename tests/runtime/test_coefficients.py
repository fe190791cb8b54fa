"""Free coefficients give the logits and gradients of a stock model that is merged by hand."""

import re

import families
import pytest
import torch
from oracles import NAMES, close, load, stock_experts
from torch.func import functional_call
from transformers import BitsAndBytesConfig

from mediator_hf import Route

pytest_plugins = ["merge_fixtures"]
IDS = families.IDS[:3]
pytestmark = pytest.mark.filterwarnings(
    "ignore:`(gradient_checkpointing_enable|past_key_values)` is deprecated"
)


def free_coefficients(layers):
    """Return [3 rows, layers + 1, 3 experts]: any numbers, one expert exactly, and none at all."""
    table = torch.zeros(3, layers + 1, len(NAMES))
    table[0] = torch.randn(table.shape[1:], generator=torch.Generator().manual_seed(0)) / 2
    table[0, 1, 0], table[0, 0, 2], table[1, :, 1] = 0, 1.25, 1
    return table


def route_of(coefficients):
    return Route(list(NAMES), coefficients, [0] * len(coefficients))


def merged_by_hand(experts, coefficients):
    """Return each row's logits from the stock base, with its weights plus coefficient * change."""
    changed = [dict(experts[name].named_parameters()) for name in NAMES]
    logits = []
    for ids, row in zip(IDS, coefficients.expand(len(IDS), *coefficients.shape[1:]), strict=True):
        weights = {}
        for name, base in experts["base"].named_parameters():
            layer = re.search(r"\.(?:layers|h)\.(\d+)\.", name)
            shares = row if row.ndim == 1 else row[int(layer[1]) if layer else -1]
            changes = torch.stack([expert[name] - base for expert in changed], dim=-1)
            weights[name] = base.detach() + changes.detach() @ shares
        logits.append(functional_call(experts["base"], weights, ids[None]).logits)
    return torch.cat(logits)


def with_gradient(logits_of, coefficients):
    """Return the logits and the gradient of a loss, through a step that keeps a tensor for it."""
    leaf = coefficients.clone().requires_grad_()
    logits = logits_of(leaf * torch.ones_like(leaf))
    logits.log_softmax(-1)[..., 7].mean().backward()
    return logits, leaf.grad


def assert_equals_hand_merge(model, experts, coefficients):
    expected = with_gradient(lambda table: merged_by_hand(experts, table), coefficients)
    assert expected[1].abs().amax(-1).all(), "some layer has no gradient to compare"
    found = with_gradient(lambda table: model(IDS, route=route_of(table)).logits, coefficients)
    close(found, expected, 3e-4)
    with torch.no_grad():
        close(model(IDS, route=route_of(coefficients)).logits, expected[0], 3e-4)


@pytest.mark.parametrize(
    ("encoding", "family"),
    [
        *(("whole", family) for family in ("qwen2", "gpt2", "mixtral")),
        *(("int4", family) for family in ("llama", "mixtral")),
        ("grid", "gpt2"),
        ("sparse", "qwen2"),
        ("factors", "gpt2"),
    ],
)
def test_any_coefficients_by_row_and_layer(packed, tiny_merge, tiny_pool, encoding, family):
    if encoding == "whole":
        folder, experts = tiny_merge("lossless", family), stock_experts(tiny_pool(family))
    else:
        folder, experts = packed(encoding, family)
    model, table = load(folder), free_coefficients(layers=3)
    # After the whole table come one route for all rows, and exactly one expert in every layer.
    for coefficients in (table, table[:1], table[1:2, 0]):
        assert_equals_hand_merge(model, experts, coefficients)


@pytest.mark.parametrize("model_type", ["lfm2", "gpt_oss"])
def test_irregular_tensors(lossless_family, model_type):
    model, experts = lossless_family(model_type)
    assert model.config.irregular_tensors
    assert_equals_hand_merge(model, experts, free_coefficients(families.LAYERS))


def test_packed_sequences_of_an_irregular_family_can_learn_one_route(lossless_family):
    model, _ = lossless_family("gpt_oss")
    table, positions = free_coefficients(families.LAYERS)[:1], torch.arange(IDS.shape[1])

    def logits_of(table):
        inputs = {"input_ids": IDS.view(1, -1), "position_ids": positions.repeat(1, len(IDS))}
        return model(**inputs, route=route_of(table)).logits

    logits, gradient = with_gradient(logits_of, table)
    close(logits, logits_of(table), 3e-4)
    assert gradient.any(-1).all()


def test_gradients_pass_through_the_route_that_a_cache_keeps(packed):
    folder, experts = packed()
    model, table = load(folder), free_coefficients(layers=3)

    def logits_of(table):
        first = model(IDS[:, :2], route=route_of(table), use_cache=True)
        rest = model(IDS[:, 2:], past_key_values=first.past_key_values)
        return torch.cat([first.logits, rest.logits], dim=1)

    for rows in (table, table[[0, 0, 0]]):
        expected = with_gradient(lambda table: merged_by_hand(experts, table), rows)
        close(with_gradient(logits_of, rows), expected, 3e-4)


def test_learning_can_follow_a_call_in_inference_mode(packed, monkeypatch):
    monkeypatch.setenv("MEDIATOR_KERNELS", "0")
    folder, experts = packed("factors", "gpt2")
    model, table = load(folder), free_coefficients(layers=3)[:1]
    with torch.inference_mode():
        model(IDS, route=route_of(table))
    assert_equals_hand_merge(model, experts, table)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(packed, reentrant):
    folder, experts = packed("int4", "mixtral")
    model = load(folder).requires_grad_(False).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equals_hand_merge(model, experts, free_coefficients(layers=3))


def test_packed_sequences(packed):
    (folder, experts), table = packed(), free_coefficients(layers=3)
    model, positions = load(folder), torch.arange(IDS.shape[1]).repeat(1, len(IDS))

    def logits_of(table):
        output = model(IDS.view(1, -1), position_ids=positions, route=route_of(table))
        return output.logits.view(*IDS.shape, -1)

    expected = with_gradient(lambda table: merged_by_hand(experts, table), table)
    close(with_gradient(logits_of, table), expected, 3e-4)


def test_a_quantised_centre_gives_way_to_whole_tensors_but_not_its_bias(tiny_merge, tiny_pool):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    model = load(tiny_merge("lossless", "qwen2"), quantization_config=config)
    experts = stock_experts(tiny_pool("qwen2"))

    def summing_to_one(table):
        # Then no share of the quantised centre is left, and the stock model is an exact oracle.
        return table + (1 - table.sum(-1, keepdim=True)) / len(NAMES)

    table = free_coefficients(layers=3)
    found = with_gradient(lambda t: model(IDS, route=route_of(summing_to_one(t))).logits, table)
    close(found, with_gradient(lambda t: merged_by_hand(experts, summing_to_one(t)), table), 3e-4)


@torch.no_grad()
@pytest.mark.parametrize("fold_cache", [0, 2])
def test_no_cache_confuses_two_scales_of_one_expert(packed, fold_cache):
    folder, experts = packed()
    model = load(folder, fold_cache=fold_cache)
    for scales in ([1, 1, 1, 1], [0.5, 0.5, 0.5, 0.5], [1, 0, -1, 1], [1, 1, 1, 1]):
        table = torch.tensor(scales)[None, :, None] * torch.tensor([1.0, 0, 0])
        first = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        [found] = model.generate(IDS, route=route_of(table), **first).logits
        close(found, merged_by_hand(experts, table)[:, -1], 0.05)


@torch.no_grad()
def test_rows_with_equal_coefficients_keep_their_lead_experts_vocabularies(packed):
    model = load(packed()[0])
    model.config.change_expert("code", unknown_tokens=[[300, 320]])
    logits = model(IDS, route=Route(list(NAMES), torch.ones(3, 3) / 3, [0, 1, 2])).logits
    hidden = (logits == torch.finfo(logits.dtype).min).sum((1, 2))
    assert hidden.tolist() == [0, 20 * IDS.shape[1], 0]
