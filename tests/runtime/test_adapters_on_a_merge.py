"""A PEFT adapter of the base acts on a merge as it does on a stock expert."""

import copy

import peft
import pytest
import tiny
import torch
from oracles import GREEDY, MIXED, batch, close, load

from mediator_hf import OptionError

pytest_plugins = ["merge_fixtures"]


@pytest.fixture
def merged(packed):
    return packed("int4")


def saved_adapter(folder, config):
    torch.manual_seed(0)
    peft.get_peft_model(tiny.base_model(), config).save_pretrained(folder)
    return folder


def lora(**options):
    options = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    return peft.LoraConfig(r=4, **{"init_lora_weights": False} | options)


def through_peft(model, adapter):
    return peft.PeftModel.from_pretrained(model, adapter)


def through_transformers(model, adapter):
    model.load_adapter(adapter)
    return model


@torch.no_grad()
@pytest.mark.parametrize("attach", [through_peft, through_transformers])
def test_a_lora_adapter_adds_to_the_routed_expert(merged, tmp_path, attach):
    folder, experts = merged
    adapter = saved_adapter(tmp_path / "adapter", lora())
    stock = through_peft(copy.deepcopy(experts["code"]), adapter)
    model = attach(load(folder), adapter)
    expected = stock(**batch()).logits
    assert not torch.allclose(expected, experts["code"](**batch()).logits, atol=0.1)
    close(model(**batch(), route="code").logits, expected)
    answer = model.generate(**batch(), route="code", **GREEDY)
    assert torch.equal(answer, stock.generate(**batch(), **GREEDY))


def test_a_lora_adapter_learns_as_on_the_expert(merged, tmp_path):
    folder, experts = merged
    adapter, gradients = saved_adapter(tmp_path / "adapter", lora()), []
    for bare, route in ((copy.deepcopy(experts["qa"]), {}), (load(folder), {"route": "qa"})):
        model = peft.PeftModel.from_pretrained(bare, adapter, is_trainable=True)
        model(**batch(), labels=batch()["input_ids"], **route).loss.backward()
        gradients.append([each.grad for each in model.parameters() if each.requires_grad])
    close(*gradients)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(use_dora=True), "Dora"),
        (lora(bias="all"), "bias='all'"),
        (lora(alpha_pattern={"^model.layers.0.mlp.up_proj": 64}), "alpha_pattern"),
        (lora(exclude_modules=r"model\.layers\.0\..*"), "exclude_modules"),
        (lora(target_modules=["lm_head"]), "head"),
        (peft.LoraConfig(init_lora_weights="olora", task_type="CAUSAL_LM"), "olora"),
        (lora(modules_to_save=["norm"]), "ModulesToSaveWrapper"),
        (
            peft.IA3Config(
                task_type="CAUSAL_LM", target_modules=["v_proj"], feedforward_modules=[]
            ),
            "ia3",
        ),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuning"),
    ],
)
def test_other_adapters_are_refused_by_name(merged, tmp_path, config, name):
    model = through_peft(load(merged[0]), saved_adapter(tmp_path, config))
    if not config.is_prompt_learning:
        with pytest.raises(OptionError, match=name):
            model.merge_and_unload()
    with pytest.raises(OptionError, match=name):
        model.generate(**batch(), route="code", **GREEDY)


@torch.no_grad()
@pytest.mark.parametrize("start", ["nora", "mica"])
def test_an_adapter_that_can_be_an_expert_also_runs_on_a_merge(merged, tmp_path, start):
    adapted = peft.get_peft_model(tiny.base_model(), lora(init_lora_weights=start))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path)
    expected = through_peft(copy.deepcopy(merged[1]["qa"]), tmp_path)(**batch()).logits
    close(through_peft(load(merged[0]), tmp_path)(**batch(), route="qa").logits, expected)


@torch.no_grad()
@pytest.mark.parametrize("storage", ["whole", "whole conv1d", "compressed", "folded"])
def test_a_merged_adapter_counts_however_the_experts_are_stored(
    merged, tiny_merge, tmp_path, storage
):
    family = "gpt2" if "conv1d" in storage else "llama"
    folder = tiny_merge("lossless", family) if "whole" in storage else merged[0]

    def logits(model):
        return [model(**batch(), route=route).logits for route in ("code", MIXED)]

    def adapted():
        torch.manual_seed(0)
        model = load(folder, fold_cache=int(storage == "folded"))
        return peft.get_peft_model(model, lora(fan_in_fan_out=family == "gpt2")).eval()

    expected = logits(model := adapted())
    with model.disable_adapter():
        plain = logits(model)
    assert not torch.allclose(plain[0], expected[0], atol=0.1)
    model.merge_adapter()
    close(logits(model), expected)
    model.unmerge_adapter()
    close(logits(model.unload()), plain)
    # With no call between attaching the adapter and merging it.
    adapted().merge_and_unload().save_pretrained(tmp_path)
    close(logits(load(tmp_path)), expected)
