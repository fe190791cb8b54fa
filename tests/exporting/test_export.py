"""Exports, against the original fine-tunes and real PEFT."""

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
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.exporting import adapter_loss, standalone_router

load = AutoModelForCausalLM.from_pretrained
IDS = torch.randint(4, tiny.VOCABULARY_SIZE, (4, 48), generator=torch.Generator().manual_seed(0))


def tensors(folder):
    return load_file(f"{folder}/model.safetensors")


@torch.no_grad()
def kl(teacher, student):
    teacher, student = teacher.logits.log_softmax(-1), student.logits.log_softmax(-1)
    return float((teacher.exp() * (teacher - student)).sum(-1).mean())


def adapted(folder, name):
    return peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapters" / name, name)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral"])
def test_a_lossless_expert_comes_back_as_it_was_saved(family, tmp_path):
    merged, original = published.merged(family=family, routed=False), published.pool(family)
    assert main(["export", str(merged), "--expert", "code", "--out", str(tmp_path)]) == 0
    torch.testing.assert_close(tensors(tmp_path), tensors(original.experts["code"]), rtol=0, atol=0)
    assert not list(tmp_path.glob("*.py"))
    assert "auto_map" not in (tmp_path / "config.json").read_text()
    assert torch.equal(load(tmp_path)(IDS).logits, load(original.experts["code"])(IDS).logits)


def test_a_blend_and_the_centre(tmp_path):
    pool, export = published.pool(), ["export", str(published.merged()), "--out", str(tmp_path)]
    assert main([*export, "--expert", "math=3", "--expert", "code"]) == 0
    math, code = map(tensors, pool.experts.values())
    by_hand = {name: 0.75 * math[name] + 0.25 * code[name] for name in math}
    torch.testing.assert_close(tensors(tmp_path), by_hand)
    assert main([*export, "--centre"]) == 1
    assert main([*export, "--centre", "--overwrite"]) == 0
    torch.testing.assert_close(tensors(tmp_path), tensors(pool.base), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_a_compressed_expert_matches_the_routed_model(recipe, tmp_path):
    mediator_hf.export(published.merged(recipe), expert="math", out=tmp_path)
    routed = load(published.merged(recipe))(IDS, route="math").logits
    torch.testing.assert_close(load(tmp_path)(IDS).logits, routed, atol=1e-4, rtol=0)


def test_an_expert_keeps_its_dtype_end_token_template_and_vocabulary(tmp_path):
    base, chat_tokenizer = tiny.base_model(), tiny.tokenizer()
    chat = tiny.fine_tuned(base, "chat")
    chat_tokenizer.add_tokens(["<tool>"])
    chat.resize_token_embeddings(len(chat_tokenizer), mean_resizing=False)
    chat_tokenizer.eos_token = tiny.IM_END
    chat.generation_config.eos_token_id = end = chat_tokenizer.eos_token_id
    chat_tokenizer.chat_template = "[{{ messages[0].content }}{{ eos_token }}"
    half = {"dtype": torch.bfloat16}
    experts = {
        "math": tiny.save(tiny.fine_tuned(base, "math"), tmp_path / "math", **half),
        "chat": tiny.save(chat, tmp_path / "chat", chat_tokenizer, **half),
    }
    inputs = {"base": tiny.save(base, tmp_path / "base", **half), "experts": experts}
    mediator_hf.merge(out=tmp_path / "out", recipe="lossless", chat_template_from="math", **inputs)
    turn = [{"role": "user", "content": "hi"}]
    mediator_hf.export(tmp_path / "out", format="peft", out=tmp_path / "peft")
    adapters = tmp_path / "peft" / "adapters"
    template = (adapters / "chat" / "chat_template.jinja").read_text()
    shared = AutoTokenizer.from_pretrained(tmp_path / "peft" / "base")
    rendered = shared.apply_chat_template(turn, chat_template=template, tokenize=False)
    assert rendered == f"[hi{tiny.IM_END}"
    assert not (adapters / "math" / "chat_template.jinja").exists()
    for name, stop, unknown in (("chat", end, None), ("math", 0, [tiny.VOCABULARY_SIZE])):
        out = tmp_path / f"exported-{name}"
        mediator_hf.export(tmp_path / "out", expert=name, out=out)
        model, (ours, own) = load(out), map(AutoTokenizer.from_pretrained, [out, experts[name]])
        assert model.dtype == torch.bfloat16
        assert model.generation_config.eos_token_id == [stop]
        assert model.config.eos_token_id == ours.eos_token_id == stop
        assert model.generation_config.suppress_tokens == unknown
        assert ours.apply_chat_template(turn) == own.apply_chat_template(turn)
        beside = GenerationConfig.from_pretrained(adapters / name)
        assert (beside.eos_token_id, beside.suppress_tokens) == ([stop], unknown)


# PEFT finds the adapter's name "base" in every key, and so takes other adapters' keys for missing.
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize("family", ["llama", "gemma", "mixtral"])
def test_full_rank_adapters_are_exact_and_share_one_base(family, tmp_path):
    merged = published.merged(family=family, routed=False)
    report = mediator_hf.export(merged, format="peft", out=tmp_path)
    assert [own.kl for own in report.adapters.values()] == [None] * 3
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
    merged = published.merged("auto", family)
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
def test_the_reported_loss_is_what_peft_loses(recipe, options, tmp_path):
    merged = published.merged(recipe)
    report = mediator_hf.export(merged, format="peft", out=tmp_path, **options)
    own, teacher = report.adapters["math"], load(merged)(IDS, route="math")
    assert bool(own.truncated) != bool(own.omitted)
    # The two measurements use different text.
    assert own.kl == pytest.approx(kl(teacher, adapted(tmp_path, "math")(IDS)), rel=0.3)
    assert own.centre_kl == pytest.approx(kl(teacher, load(tmp_path / "base")(IDS)), rel=0.3)
    assert f"{own.kl:.2g}" in (tmp_path / "README.md").read_text()
    config = json.loads((tmp_path / "adapters/math/adapter_config.json").read_bytes())
    assert config["modules_to_save"] is None


@pytest.mark.parametrize(
    ("format", "family", "remedy"),
    [("peft", "gpt2", "--expert NAME"), ("vllm", "llama", "--target vllm")],
    ids=["biases", "norms"],
)
def test_a_lossy_adapter_is_written_only_when_asked_for(
    format, family, remedy, tmp_path, capsys, monkeypatch
):
    # A tiny model's biases matter little.
    monkeypatch.setattr(adapter_loss, "TOLERATED", 0.0005)
    merged, out = published.merged(family=family, routed=False), tmp_path / "out"
    command = ["export", str(merged), "--format", format, "--out", str(out)]
    assert main(command)
    expected = rf"math \(.*code \(.*{remedy}.*--accept-loss deltas"
    assert re.search(expected, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())
    assert main([*command, "--accept-loss", "deltas"]) == 0
    centre = load(out / "base" if format == "peft" else out)
    student = peft.PeftModel.from_pretrained(centre, out / "adapters" / "math")
    assert kl(load(merged)(IDS, route="math"), student(IDS)) > adapter_loss.TOLERATED


@pytest.mark.parametrize(("recipe", "family"), [("paper", "llama"), ("auto", "qwen2")])
def test_the_router_works_alone(recipe, family, tmp_path):
    merged = published.merged(recipe, family)
    mediator_hf.export(merged, format="peft", out=tmp_path / "out")
    folder = shutil.move(tmp_path / "out/router", tmp_path / "router")
    prompts = [prompt for name in ("math", "code", "qa") for prompt in tiny.prompts(name, 2, 1)]
    inputs = AutoTokenizer.from_pretrained(folder)(prompts, padding=True, return_tensors="pt")
    router, model = load(folder), load(merged)
    torch.testing.assert_close(router.route(**inputs).weights, model.route(**inputs).weights)
    layers = model.config.router["layers"]
    assert len(router.backbone.model.layers) == layers
    assert not list(router.experts.buffers())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "choose one of"),
        ("--centre --expert math", "choose one of"),
        ("--format peft --expert math", "choose one of"),
        ("--expert maht", "The experts are: math, code, base"),
        ("--expert math=most", "NAME=WEIGHT"),
        ("--expert math=-1", "from 0 up"),
        ("--expert math --expert math", "given twice"),
        ("--expert math --rank 4", "are for --format peft"),
        ("--format peft --rank 0", "at least 1"),
        ("--format peft --accept-loss tower", "takes only deltas"),
    ],
)
def test_bad_choices(flags, message, tmp_path, capsys):
    assert main(["export", str(published.merged()), "--out", str(tmp_path / "x"), *flags.split()])
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_an_export_cannot_replace_its_input_or_leave_its_folder(tmp_path):
    merged = shutil.copytree(published.merged(), tmp_path / "merged")
    with pytest.raises(mediator_hf.OutputError, match="is or contains the input"):
        mediator_hf.export(merged, centre=True, out=merged, overwrite=True)
    config = json.loads((merged / "config.json").read_bytes())
    config["expert_names"][0] = "../../../outside"
    (merged / "config.json").write_text(json.dumps(config))
    with pytest.raises(mediator_hf.RepositoryError, match="names the expert"):
        mediator_hf.export(merged, format="peft", out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [merged]


def test_a_damaged_tokenizer_is_named(tmp_path):
    merged = shutil.copytree(published.merged(), tmp_path / "merged")
    (merged / "tokenizer.json").write_text("{}")
    with pytest.raises(mediator_hf.RepositoryError, match="cannot read the tokenizer of"):
        mediator_hf.export(merged, centre=True, out=tmp_path / "out")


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
