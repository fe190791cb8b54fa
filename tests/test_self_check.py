"""A merge notices by itself when an expert does not come out as it went in."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from oracles import QUICK, load
from peft import LoraConfig, get_peft_model

import mediator_hf
from mediator_hf.checkpoints.adapters import AdapterWeights
from mediator_hf.merging import self_check
from mediator_hf.runtime import routed_modules


@pytest.fixture(scope="module")
def base(tiny_pool):
    return tiny_pool("llama").base


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(load(base), config).save_pretrained(folder := tmp_path_factory.mktemp("lora"))
    return folder


def findings(report, kind="self_check"):
    return [own for own in [*report.warnings, *report.notes] if own.kind == kind]


def merged(base, experts, tmp_path, **options):
    options = {"recipe": "lossless"} | options
    return mediator_hf.merge(base=base, experts=experts, out=tmp_path / "merged", **options)


def test_heavy_compression_is_no_finding(tiny_pool, adapter, tmp_path):
    pool = tiny_pool("llama")
    experts = {"math": pool.experts["math"], "lora": adapter}
    report = merged(
        pool.base, experts, tmp_path, recipe="auto", budget=0.2, dtype="bfloat16", **QUICK
    )
    assert findings(report) == findings(report, "unchecked") == []


def skip_adapters(monkeypatch):
    monkeypatch.setattr(AdapterWeights, "read", lambda self, name: self._parent.read(name))
    monkeypatch.setattr(AdapterWeights, "factors", lambda self, name: None)


def test_a_wrongly_applied_adapter_is_a_warning(base, adapter, tmp_path, monkeypatch):
    skip_adapters(monkeypatch)
    report = merged(
        base, {"math": adapter}, tmp_path, prompts={"math": tiny.prompts("math")}, **QUICK
    )
    assert report.experts[0].fidelity == 100
    [warning] = findings(report)
    assert warning in report.warnings and warning.experts == ("math",)
    assert "% from the original and" in warning
    assert warning in json.loads((tmp_path / "merged" / "report.json").read_text())["warnings"]


def test_an_added_expert_is_checked_too(tiny_merge, base, adapter, tmp_path, monkeypatch):
    model = tiny_merge("auto")
    skip_adapters(monkeypatch)
    options = {"source": adapter, "base": base, "prompts": tiny.prompts("chat")}
    [warning] = findings(mediator_hf.add(model, expert="chat", out=tmp_path / "more", **options))
    assert warning.startswith("chat differs")


def test_a_delta_that_the_runtime_loses_is_a_warning(tiny_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(routed_modules, "tied_names", lambda model: {})
    pool = tiny_pool("llama")
    [warning] = findings(merged(pool.base, {"qa": pool.experts["qa"]}, tmp_path))
    assert "from the reloaded model" in warning


@pytest.mark.parametrize(
    ("positions", "factor", "warns"),
    [([0, -1], -50, False), (slice(8), -50, True), ([0], torch.nan, True)],
)
def test_in_16_bits_a_few_positions_may_differ(
    base, adapter, tmp_path, monkeypatch, positions, factor, warns
):
    routed_logits = self_check.SelfCheck._routed_logits

    def spoiled(check, tokens):
        logits = routed_logits(check, tokens)
        logits["qa"][positions] *= factor
        return logits

    monkeypatch.setattr(self_check, "LARGEST_IN_FLOAT32", 0)
    monkeypatch.setattr(self_check.SelfCheck, "_routed_logits", spoiled)
    found = findings(merged(base, {"qa": adapter}, tmp_path, dtype="bfloat16"))
    assert ["from the reloaded model" in own for own in found] == [True] * warns


def test_a_token_that_only_the_expert_keeps_whole_is_a_warning(tiny_pool, tmp_path):
    pool, tokenizer = tiny_pool("llama"), tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["a"]})
    own = tiny.save(load(pool.experts["qa"]), tmp_path / "qa", tokenizer)
    report = merged(pool.base, pool.experts | {"qa": own}, tmp_path)
    [warning] = report.warnings
    assert warning.startswith("qa does not read text as it did alone. In '")
    assert findings(report, "tokenizer") == []


def test_a_template_that_the_merge_cannot_write_is_a_warning(tiny_pool, tmp_path):
    pool, experts = tiny_pool("llama"), {}
    # The first has no marks by which a conversation could be read back and put in another form.
    templates = {"math": "{% for m in messages %}{{ m.content }}{% endfor %}", "qa": tiny.CHATML}
    for name, template in templates.items():
        (tokenizer := tiny.tokenizer()).chat_template = template
        experts[name] = tiny.save(load(pool.experts[name]), tmp_path / name, tokenizer)
    [warning] = findings(merged(pool.base, experts, tmp_path, chat_template_from="math"))
    assert warning.experts == ("qa",) and "it would get <|im_start|>" in warning


def test_what_could_not_be_compared_is_said(base, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1))
    [note] = findings(merged(base, {"math": adapter}, tmp_path), "unchecked")
    assert "free memory" in note and str(Path(base).parent) not in note


def test_tools_that_only_the_experts_template_writes_are_a_warning(tiny_pool, tmp_path):
    pool, tokenizer = tiny_pool("llama"), tiny.tokenizer()
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHATML
    own = tiny.save(load(pool.experts["qa"]), tmp_path / "qa", tokenizer)
    [warning] = findings(merged(pool.base, pool.experts | {"qa": own}, tmp_path))
    assert warning.startswith("qa does not read text")


def test_an_adapter_with_a_padded_embedding_is_compared(base, tmp_path):
    (model := load(base)).resize_token_embeddings(384, mean_resizing=False)
    config = LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    get_peft_model(model, config).save_pretrained(tmp_path / "wide")
    report = merged(base, {"wide": tmp_path / "wide"}, tmp_path)
    assert findings(report) == findings(report, "unchecked") == []


def test_a_check_that_fails_keeps_the_merge(base, adapter, tmp_path, monkeypatch):
    def fail(self):
        raise OSError(f"no {tmp_path}/file here")

    monkeypatch.setattr("mediator_hf.merging.self_check.SelfCheck.run", fail)
    [warning] = findings(merged(base, {"math": adapter}, tmp_path))
    assert warning == "The merge could not be reloaded and checked: no ... here."
    assert load(tmp_path / "merged").config.expert_names == ["math", "base"]
