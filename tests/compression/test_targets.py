"""A merge that is planned for another engine holds only what that engine runs exactly."""

import json

import pytest
import tiny
import torch
import yaml
from oracles import QUICK, batch, close, load
from peft import LoraConfig, get_peft_model
from stored import specs_by_tensor

import mediator_hf
from mediator_hf import OptionError, export, merge

pytestmark = pytest.mark.usefixtures("no_self_check")

MATRICES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def deltas(folder):
    """Return the expert, the module's name, the encoding and the size of each delta."""
    config = json.loads((folder / "config.json").read_text())
    return [
        (expert["name"], name.removesuffix(".weight").rpartition(".")[2], *spec.split(":")[:2])
        for expert in config["experts"]
        for name, spec in zip(config["tensor_names"], specs_by_tensor(config, expert), strict=True)
        if spec
    ]


def merged(pool, out, **options):
    return merge(base=pool.base, experts=pool.experts, out=out, **{"budget": 1.0} | options)


@pytest.fixture(scope="module")
def at_rank_4(shallow_pool, tmp_path_factory):
    merged(
        shallow_pool("llama"),
        out := tmp_path_factory.mktemp("vllm") / "merged",
        target="vllm",
        max_rank=4,
    )
    return out


@pytest.fixture(scope="module")
def chat(shallow_pool, tmp_path_factory):
    """Return the options that add a third fine-tune."""
    model = tiny.fine_tuned(load(shallow_pool("llama").base), "chat")
    return {"expert": "chat", "source": tiny.save(model, tmp_path_factory.mktemp("chat"))}


@pytest.mark.parametrize(
    ("target", "family", "modules"),
    [
        ("vllm", "mixtral", (*MATRICES[:4], "embed_tokens", "lm_head")),
        ("llama.cpp", "qwen2", (*MATRICES, "embed_tokens", "lm_head")),
        ("llama.cpp", "gpt2", ("c_attn", "c_proj", "c_fc")),
    ],
)
def test_only_what_the_engine_reaches_gets_a_delta(shallow_pool, tmp_path, target, family, modules):
    merged(shallow_pool(family), tmp_path / "merged", target=target, max_rank=6, centre="base")
    found = deltas(tmp_path / "merged")
    assert {module for _, module, _, _ in found if "norm" not in module} == set(modules)
    assert {encoding for _, _, encoding, _ in found} == {"int4"}
    assert max(int(rank) for *_, rank in found) == 6


def test_a_merge_for_vllm_has_any_encoding_but_none_on_fused_experts(shallow_pool, tmp_path):
    merged(shallow_pool("mixtral"), tmp_path / "merged", target="vllm", centre="base")
    found = deltas(tmp_path / "merged")
    assert {module for _, module, _, _ in found}.isdisjoint(["experts", "gate"])
    assert "norm" in {module for _, module, _, _ in found}
    report = export(tmp_path / "merged", out=tmp_path / "out", format="vllm")
    assert not any(adapter.omitted for adapter in report.adapters.values())


def test_adapters_stay_as_trained(shallow_pool, tmp_path):
    base, experts = shallow_pool("llama").base, {}
    for name, rank in (("math", 12), ("code", 3)):
        torch.manual_seed(rank)
        config = LoraConfig(r=rank, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        experts[name] = get_peft_model(load(base), config).eval()
        experts[name].save_pretrained(tmp_path / name)
    out, paths = tmp_path / "merged", {name: tmp_path / name for name in experts}
    merge(base=base, experts=paths, target="llama.cpp", budget=1.0, out=out)
    for name, expert in experts.items():
        close(load(out)(**batch(), route=name).logits, expert(**batch()).logits)


def test_a_fine_tune_that_does_not_fit_is_named_with_its_figure(shallow_pool, tmp_path):
    pool, out = shallow_pool("llama"), tmp_path / "merged"
    report = merged(
        pool, out, target="llama.cpp", max_rank=1, prompts=pool.prompts, centre="base", **QUICK
    )
    [warning] = (text for text in report.warnings if text.startswith("code has a fidelity"))
    assert f"only {report.experts[1].fidelity:.0f}." in warning
    assert "`--centre code`" in warning


def test_the_expert_that_is_the_centre_is_exact_and_can_be_removed(shallow_pool, tmp_path):
    pool, out = shallow_pool("llama"), tmp_path / "merged"
    merged(pool, out, target="vllm", max_rank=2, centre="code")
    assert "code" not in {expert for expert, *_ in deltas(out)}
    close(load(out)(**batch(), route="code").logits, load(pool.experts["code"])(**batch()).logits)
    mediator_hf.remove(out, expert="code", out=tmp_path / "less")
    assert "centre" not in yaml.safe_load((tmp_path / "less" / "recipe.yaml").read_text())


def test_an_added_expert_is_planned_for_the_same_target(at_rank_4, chat, tmp_path):
    mediator_hf.add(at_rank_4, **chat, out=(out := tmp_path / "more"))
    assert max(int(rank) for expert, *_, rank in deltas(out) if expert == "chat") == 4


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"target": "ollama"}, "target: .*vllm"),
        ("llama", {"target": "vllm", "recipe": "lossless", "budget": None}, "it is for auto"),
        ("llama", {"max_rank": 8}, "max_rank: it needs a target"),
        ("llama", {"centre": "maths"}, "Did you mean 'math'"),
    ],
)
def test_impossible_plans_are_refused(shallow_pool, tmp_path, family, options, message):
    with pytest.raises(OptionError, match=message):
        merged(shallow_pool(family), tmp_path / "merged", **options)
    assert not any(tmp_path.iterdir())
