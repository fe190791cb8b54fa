"""The btx and wemoe baselines equal stock models, and their repositories run alone."""

import functools
import math
import sys
from contextlib import contextmanager

import pytest
import tiny
import torch
from oracles import load
from task_vectors import IDS, base_and_vectors, stock_model, weights
from transformers import (
    CONFIG_MAPPING,
    MixtralForCausalLM,
    dynamic_module_utils,
)

from mediator_hf import CheckpointError
from mediator_hf.baselines.btx import imbalance
from mediator_hf.scoring.likelihood import predictions


@pytest.mark.parametrize("top_k", [1, 2])
def test_btx_equals_a_stock_mixtral_with_the_same_gates(pool, merged, top_k):
    model, experts = load(merged("btx", top_k=top_k)), list(map(weights, pool().experts.values()))
    config = tiny.base_model("mixtral", num_local_experts=3, num_experts_per_tok=top_k).config
    config.update({"tie_word_embeddings": True, "rms_norm_eps": 1e-6})
    config.rope_parameters = model.config.text_config.rope_parameters
    mixtral = MixtralForCausalLM(config).eval()

    def stacked(name, *parts):
        mlp = name.partition("experts")[0]
        return torch.stack(
            [torch.cat([expert[f"{mlp}{p}.weight"] for p in parts]) for expert in experts]
        )

    for name, parameter in mixtral.named_parameters():
        if name.endswith("gate_up_proj"):
            parameter.copy_(stacked(name, "gate_proj", "up_proj"))
        elif name.endswith("down_proj"):
            parameter.copy_(stacked(name, "down_proj"))
        elif name.endswith("gate.weight"):
            parameter.copy_(model.backbone.get_parameter(name))
        else:
            parameter.copy_(sum(expert[name] for expert in experts) / 3)
    torch.testing.assert_close(model(IDS).logits, mixtral(IDS).logits, atol=1e-4, rtol=0)


def test_the_load_balancing_term_by_hand():
    logits = torch.tensor([[math.log(3), 0.0], [0.0, math.log(3)]])
    assert float(imbalance(logits, 1)) == pytest.approx(1)
    assert float(imbalance(logits[:1], 1)) == pytest.approx(2 * 0.75)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_wemoe_holds_the_weights_that_the_prompt_gave(pool, merged, family):
    model, (base, vectors) = load(merged("wemoe", family)), base_and_vectors(pool(family))
    prompt, response = IDS[0, :6].tolist(), IDS[0, 6:].tolist()
    expected = stock_model(pool(family), {n: base[n] + 0.3 * vectors[n].sum(0) for n in base})

    def set_weights(name, mlp, inputs):
        if inputs[0].shape[1] == 1:
            return
        mean = model.backbone.get_submodule(name).gate(inputs[0][0, :6]).mean(0)
        assert 1e-3 < (mean - 0.3).abs().max() < 0.1
        for key, parameter in mlp.named_parameters(name):
            parameter.copy_(base[key] + torch.tensordot(mean, vectors[key], 1))

    for name in model.config.mlps:
        expected.get_submodule(name).register_forward_pre_hook(functools.partial(set_weights, name))
    logits, close = expected(IDS).logits[0], {"atol": 1e-4, "rtol": 0}
    labels = torch.tensor([[-100] * 6 + response])
    torch.testing.assert_close(model(IDS, labels=labels).logits[0], logits, **close)
    (scored,) = predictions(model, prompt, [response])
    torch.testing.assert_close(scored, logits[5:].log_softmax(-1), **close)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(IDS[:, :6], **options).logits for each in (model, expected))
    torch.testing.assert_close(ours, theirs, **close)


@pytest.mark.parametrize("recipe", ["btx", "wemoe"])
def test_gated_repositories_run_without_this_package(merged, tmp_path, monkeypatch, recipe):
    folder = merged(recipe)
    expected = load(folder).generate(IDS, max_new_tokens=4)
    # The package can then be neither imported nor found through the Auto classes.
    monkeypatch.delitem(CONFIG_MAPPING._extra_content, f"mediator_{recipe}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "mediator_hf"]:
        monkeypatch.setitem(sys.modules, name, None)
    with private_module_cache(tmp_path):
        model = load(folder, trust_remote_code=True)
        assert type(model).__module__.startswith("transformers_modules.")
        assert model.generate(IDS, max_new_tokens=4).equal(expected)


@contextmanager
def private_module_cache(folder):
    """Import a repository's code from `folder`, and leave no trace of it for other tests."""

    def imported():
        return [name for name in sys.modules if name.startswith("transformers_modules")]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
        patch.syspath_prepend(folder)
        for name in imported():
            patch.delitem(sys.modules, name)
        try:
            yield
        finally:
            for name in imported():
                del sys.modules[name]


@pytest.mark.parametrize("recipe", ["btx", "wemoe"])
def test_gates_refuse_a_model_that_is_already_a_mixture(merged, recipe):
    with pytest.raises(CheckpointError, match="mixtral"):
        merged(recipe, "mixtral")
