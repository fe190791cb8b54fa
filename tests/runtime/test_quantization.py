"""A quantised centre keeps every delta. The oracle is a stock model that was quantised alike."""

import copy

import hub_stand_in
import pytest
import torch
import transformers
from oracles import (
    MIXED,
    NAMES,
    PROMPTS,
    assert_rows_match,
    batch,
    close,
    load,
    slow,
    stock_experts,
)
from torch import nn
from transformers.pytorch_utils import Conv1D

from mediator_hf import OptionError, RepositoryError, export, inspect, remove
from mediator_hf.serving.engines.quantization import quantization_config

pytest_plugins = ["merge_fixtures"]
pytestmark = pytest.mark.filterwarnings("ignore:MatMul8bitLt")
METHODS = ["bnb-4bit", "bnb-8bit", "torchao-8bit", "torchao-4bit"]


def quantized(folder, method, dtype=torch.float32, **options):
    config = quantization_config(method, "cpu", dtype)
    return load(folder, quantization_config=config, dtype=dtype, device_map="cpu", **options)


def dtype_for(method):
    return torch.bfloat16 if method == "torchao-4bit" else torch.float32


def quantized_layers(model):
    linear = (module for module in model.modules() if isinstance(module, nn.Linear))
    return [module for module in linear if type(module.weight) is not nn.Parameter]


def with_differences(stock, base, expert):
    """Return the quantised `stock` base, with hooks that add what the expert changed."""
    for name, module in stock.named_modules():
        changed, plain = expert.get_submodule(name), base.get_submodule(name)
        for key, parameter in list(module.named_parameters(recurse=False)):
            if type(parameter) is nn.Parameter:
                parameter.data = getattr(changed, key).to(parameter.dtype)
                continue
            change = changed.weight - plain.weight
            change = change if isinstance(changed, Conv1D) else change.T
            module.register_forward_hook(
                lambda _, x, y, change=change: (y + x[0].float() @ change).to(y.dtype)
            )
    return stock


@torch.no_grad()
@pytest.mark.parametrize(
    ("method", "family"),
    [
        *((method, "qwen2") for method in METHODS),
        ("bnb-4bit", "gpt2"),
        *(slow(method, "mixtral") for method in METHODS),
        slow("bnb-8bit", "gpt2"),
    ],
)
def test_deltas_are_added_to_quantized_layers(packed, tiny_pool, method, family):
    (folder, experts), dtype = packed("int4", family), dtype_for(method)
    stock = quantized(tiny_pool(family).base, method, dtype)
    inputs = batch(PROMPTS[:1])
    unchanged = stock(**inputs).logits
    expected = with_differences(stock, experts["base"], experts["code"])(**inputs).logits
    model = quantized(folder, method, dtype)
    assert len(quantized_layers(model)) == len(quantized_layers(stock)) > 0
    for fast_kernels, fold_cache in ((True, 0), (False, 0), (True, 1)):
        model.config.update({"fast_kernels": fast_kernels, "fold_cache": fold_cache})
        scored = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        [step] = model.generate(**inputs, route="code", **scored).logits
        [row, *_] = model(**batch(PROMPTS[:1] * 3), route=MIXED).logits
        for found, part in ((step, slice(-1, None)), (row, slice(None))):
            effect = (expected - unchanged)[:, part].float().norm()
            # Both round their activations, one to 8 bits and one to 16.
            limit = 0.2 if method in ("bnb-8bit", "torchao-4bit") else 0.02
            assert (found - expected[:, part]).float().norm() < limit * effect


@pytest.mark.parametrize("method", ["bnb-4bit", slow("torchao-8bit")])
def test_experts_stored_whole_lose_nothing(tiny_merge, tiny_pool, method):
    model = quantized(tiny_merge("lossless", "qwen2"), method)
    routes = ["code", {"math": 0.7, "qa": 0.3}, "qa"]
    assert_rows_match(model, stock_experts(tiny_pool("qwen2")), routes)


@torch.no_grad()
@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_merge_is_saved_and_loaded(tiny_merge, tmp_path, method):
    folder = tiny_merge("auto")
    if method == "torchao-4bit":
        # torchao cannot save the packing that it uses on a CPU.
        from torchao.quantization import IntxWeightOnlyConfig, PerGroup

        config = transformers.TorchAoConfig(IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
        model = load(folder, quantization_config=config, device_map="cpu")
    else:
        model = quantized(folder, method)
    # Before any use, on which bitsandbytes may round its scales for a CPU kernel.
    model.save_pretrained(tmp_path)
    expected = [model(**batch(), route=route).logits for route in (MIXED, None)]
    again = load(tmp_path, device_map="cpu")
    assert len(quantized_layers(again)) == len(quantized_layers(model))
    # torchao takes minutes over a real merge's list of deltas.
    assert "experts." not in str(getattr(again.hf_quantizer, "metadata", ""))
    close(again.experts.state_dict(), model.experts.state_dict(), 0)
    close([again(**batch(), route=route).logits for route in (MIXED, None)], expected)


@torch.no_grad()
def test_a_pushed_copy_loads_and_says_that_it_is_quantized(tiny_merge, tmp_path):
    model = quantized(tiny_merge("auto"), "bnb-4bit")
    with hub_stand_in.running(tmp_path / "home") as hub:
        model.push_to_hub("me/small")
        again = load("me/small", device_map="cpu")
        close(again(**batch(), route=MIXED).logits, model(**batch(), route=MIXED).logits)
        assert hub.repositories["me/small"].files["README.md"].count(b"is quantised") == 1
        assert inspect("me/small").find("quantized")
        for verb in (export, remove):
            with pytest.raises(RepositoryError, match="saved quantised"):
                verb("me/small", expert="math", out=tmp_path / "out")


@torch.no_grad()
def test_quantizing_and_dequantizing_after_loading(packed):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    folder, _ = packed("int4", "qwen2")
    model = load(folder)
    quantize_(model.backbone.model, Int8WeightOnlyConfig())
    expected = quantized(folder, "torchao-8bit")(**batch(), route=MIXED).logits
    close(model(**batch(), route=MIXED).logits, expected)

    model = quantized(packed("int4", "gpt2")[0], "bnb-4bit")
    restored = copy.deepcopy(model)
    restored.dequantize()
    assert not quantized_layers(restored)
    close(restored(**batch(), route=MIXED).logits, model(**batch(), route=MIXED).logits, 0.1)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (lambda: transformers.QuantoConfig(), "quanto"),
        (lambda: transformers.AwqConfig(), "awq"),
        (lambda: {"quant_method": "gptq", "bits": 4}, "gptq"),
    ],
)
def test_other_quantizers_are_refused_by_name(tiny_merge, settings, name):
    with pytest.raises(OptionError, match=f"{name}.*bitsandbytes or torchao"):
        load(tiny_merge("lossless"), quantization_config=settings())


def test_a_replaced_or_bypassed_layer_is_refused_by_name(tiny_merge):
    class FusedLinear(nn.Linear):
        pass

    model = load(tiny_merge("lossless"))
    mlp = model.backbone.model.layers[1].mlp
    routed, mlp.up_proj = mlp.up_proj, FusedLinear(64, 128, bias=False)
    with pytest.raises(OptionError, match=r"FusedLinear would lose .*layers\.1\.mlp\.up_proj"):
        model.generate(**batch(), route=NAMES[0])
    mlp.up_proj = routed
    mlp.forward = lambda x: mlp.down_proj(mlp.gate_proj(x) * (x @ routed.weight.T))
    with pytest.raises(OptionError, match=r"layers\.1\.mlp\.up_proj was never called.*LlamaMLP"):
        model(**batch(), route=NAMES[0])
