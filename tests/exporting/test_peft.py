"""Real PEFT runs the exported adapters as the merge runs its experts."""

import json
import re
import shutil

import peft
import published
import pytest
import tiny
import torch
from oracles import slow
from paths import ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.exporting import adapter_loss, standalone_router

load = AutoModelForCausalLM.from_pretrained
IDS = torch.randint(4, tiny.VOCABULARY_SIZE, (4, 48), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def kl(teacher, student):
    teacher, student = teacher.logits.log_softmax(-1), student.logits.log_softmax(-1)
    return float((teacher.exp() * (teacher - student)).sum(-1).mean())


def adapted(folder, name):
    return peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapters" / name, name)


# PEFT finds the adapter's name "base" in every key, and so takes other adapters' keys for missing.
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("family", ["llama", "gemma", "mixtral"])
def test_full_rank_adapters_are_exact_and_share_one_base(family, tmp_path):
    merged = published.merged(family=family, routed=False)
    report = mediator_hf.export(merged, format="peft", out=tmp_path)
    assert [adapter.kl for adapter in report.adapters.values()] == [None] * 3
    assert not (tmp_path / "router").exists()
    model, pool = adapted(tmp_path, "math"), published.pool(family)
    for name in ("code", "base"):
        model.load_adapter(tmp_path / "adapters" / name, name)
    for name, original in (pool.experts | {"base": pool.base}).items():
        model.set_adapter(name)
        assert kl(load(original)(IDS), model(IDS)) < 1e-6
    model.set_adapter("math")
    assert kl(load(pool.experts["math"])(IDS), model.merge_and_unload()(IDS)) < 1e-6


@pytest.mark.parametrize("family", ["llama", slow("qwen2"), "gpt2"])
def test_adapters_of_an_auto_merge_match_the_routed_model(family, tmp_path):
    merged = published.merged("auto", family, routed=family == "llama")
    assert main(["export", str(merged), "--format", "peft", "--out", str(tmp_path)]) == 0
    routed, centre = load(merged), load(tmp_path / "base")
    for name in ("math", "code"):
        teacher = routed(IDS, route=name)
        assert kl(teacher, adapted(tmp_path, name)(IDS)) < min(0.01, kl(teacher, centre(IDS)) / 10)


def test_the_rank_rises_until_the_adapter_matches(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_loss, "FIRST_RANK", 1)
    merged = published.merged("lossless")
    mediator_hf.export(merged, format="peft", out=tmp_path / "fixed", rank=1)
    mediator_hf.export(merged, format="peft", out=tmp_path / "found")
    teacher = load(merged)(IDS, route="math")
    fixed, found = (kl(teacher, adapted(tmp_path / n, "math")(IDS)) for n in ("fixed", "found"))
    assert found < 0.01 < fixed


@pytest.mark.parametrize(
    ("recipe", "options"), [("paper", {"rank": 4}), ("lossless", {"lora_only": True})]
)
@pytest.mark.usefixtures("whole_text")
def test_the_reported_loss_is_what_peft_loses(recipe, options, tmp_path):
    merged = published.merged(recipe)
    report = mediator_hf.export(merged, format="peft", out=tmp_path, **options)
    adapter, teacher = report.adapters["math"], load(merged)(IDS, route="math")
    assert bool(adapter.truncated) != bool(adapter.omitted)
    # The two measurements use different text.
    assert adapter.kl == pytest.approx(kl(teacher, adapted(tmp_path, "math")(IDS)), rel=0.3)
    assert adapter.centre_kl == pytest.approx(kl(teacher, load(tmp_path / "base")(IDS)), rel=0.3)
    assert f"{adapter.kl:.2g}" in (tmp_path / "README.md").read_text()
    config = json.loads((tmp_path / "adapters/math/adapter_config.json").read_bytes())
    assert config["modules_to_save"] is None


def test_a_lossy_adapter_is_written_only_when_asked_for(tmp_path, capsys, monkeypatch):
    # A tiny model's biases matter little.
    monkeypatch.setattr(adapter_loss, "TOLERATED", 0.0005)
    merged, out = published.merged(family="gpt2", routed=False), tmp_path / "out"
    command = ["export", str(merged), "--format", "peft", "--out", str(out)]
    assert main(command)
    expected = r"math \(.*code \(.*--expert NAME.*--accept-loss deltas"
    assert re.search(expected, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())
    assert main([*command, "--accept-loss", "deltas"]) == 0
    centre = load(out / "base")
    student = peft.PeftModel.from_pretrained(centre, out / "adapters" / "math")
    assert kl(load(merged)(IDS, route="math"), student(IDS)) > adapter_loss.TOLERATED


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_the_router_works_alone(recipe, tiny_merge, tmp_path):
    # The auto merge is a Qwen2, whose head is not tied and whose config lists its layers.
    merged = tiny_merge("auto", "qwen2") if recipe == "auto" else published.merged(recipe)
    mediator_hf.export(merged, format="peft", out=tmp_path / "out")
    folder = shutil.move(tmp_path / "out/router", tmp_path / "router")
    prompts = [prompt for name in ("math", "code", "qa") for prompt in tiny.prompts(name, 2, 1)]
    inputs = AutoTokenizer.from_pretrained(folder)(prompts, padding=True, return_tensors="pt")
    router, model = load(folder), load(merged)
    torch.testing.assert_close(router.route(**inputs).weights, model.route(**inputs).weights)
    layers = model.config.router["layers"]
    assert len(router.backbone.model.layers) == layers
    assert not list(router.experts.buffers())


def test_the_manuals_router_and_adapter_snippet_runs(tmp_path, monkeypatch):
    manual = (ROOT / "docs/reference/export.md").read_text(encoding="utf-8")
    merged, ran = published.merged("auto"), {}
    # As for an architecture whose early layers change with its depth.
    monkeypatch.setattr(standalone_router, "_reads_alike", lambda first, second: False)
    mediator_hf.export(merged, format="peft", out=tmp_path / "OUT")
    code = published.snippet(manual.partition("## PEFT adapters")[2])
    exec(code.replace('"OUT/', f'"{tmp_path}/OUT/').replace("code=True", "code=False"), ran)
    assert len(ran["router"].backbone.model.layers) == 3
    assert [ran["name"]] == load(merged).route(ran["inputs"].input_ids).leaders
