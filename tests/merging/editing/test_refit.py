"""refit() changes the router, and nothing else."""

import json
import shutil

import published
import pytest
import tiny
import torch
from oracles import NAMES, PROMPTS, batch, close, load
from paths import FORMATS
from routers import chances, nearest, recipe_of, save_encoder

from mediator_hf import MediatorError, inspect, refit
from mediator_hf.cli import main

FORMAT_1 = FORMATS / "1"
FILES = {name: tiny.prompts(name) for name in NAMES}
# So few are not held out, which takes most of a refit's time.
FEW = {"prompts": {name: texts[:4] for name, texts in FILES.items()}, "replace": True}
CAPITALS = tiny.prompts("chat", 3, seed=5)


def weight_files(folder):
    """Return the contents of each file that holds anything but the router."""
    paths = set(folder.glob("*.safetensors")) - {folder / "router.safetensors"}
    return sorted(path.read_bytes() for path in paths)


def test_one_expert_gets_new_prompts_and_the_rest_stays(with_encoder, tmp_path, capsys):
    (tmp_path / "code.txt").write_text("\n".join(tiny.prompts("chat")))
    out = tmp_path / "out"
    flags = [f"--prompts=code={tmp_path / 'code.txt'}", "--describe=code=capitals", f"--out={out}"]
    assert main(["refit", str(with_encoder), *flags]) == 0
    assert "math, qa were measured before the change to code" in capsys.readouterr().out
    assert weight_files(out) == weight_files(with_encoder) != []
    model, earlier = load(out), load(with_encoder)
    assert nearest(model, [PROMPTS[0], *CAPITALS]) == ["math", *["code"] * 3]
    assert chances(with_encoder, CAPITALS)["code"].max() < chances(out, CAPITALS)["code"].min()
    for new, old in zip(model.router.topics, earlier.router.topics, strict=True):
        assert new.centroids.equal(old.centroids) == (new.name != "code")
    before, after = inspect(with_encoder), inspect(out)
    assert after.router.confusion["math"] == before.router.confusion["math"]
    assert after.router.encoder == before.router.encoder
    assert [entry.fidelity for entry in after.experts] == [
        entry.fidelity for entry in before.experts
    ]
    assert after.experts[1].description == recipe_of(out)["describe"]["code"] == "capitals"
    for name in ("LICENSE-router.txt", "generation_config.json", "tokenizer.json"):
        assert (out / name).read_bytes() == (with_encoder / name).read_bytes()


@pytest.mark.parametrize("recipe", ["lossless", "paper"])
def test_a_few_corrections_do_not_take_the_place_of_an_experts_prompts(
    recipe, tiny_merge, tmp_path, capsys
):
    flags = [f"--out={tmp_path / 'out'}"]
    for name, texts in (FILES | {"math": tiny.prompts("math", 8, seed=1)}).items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
        flags.append(f"--prompts={name}={tmp_path / name}.txt")
    assert main(["refit", str(tiny_merge(recipe)), *flags]) == 1
    said = capsys.readouterr().err
    assert "you gave 8 for math, which has" in said and "append them to the file" in said
    assert not (tmp_path / "out").exists()
    assert main(["refit", str(tiny_merge(recipe)), *flags, "--replace"]) == 0
    assert inspect(tmp_path / "out").router.held_out("math").total <= 8


def test_the_same_prompts_give_the_merges_router(tiny_merge, tmp_path):
    source = tiny_merge("lossless")
    rows = {
        name: [{"prompt": text, "response": text[:4]} for text in FILES[name]] for name in NAMES
    }
    report = refit(source, prompts=rows, router="centre", out=tmp_path / "out")
    close(chances(tmp_path / "out"), chances(source))
    assert report.router == inspect(source).router
    assert not report.find("stale_figures", "router_budget")


def test_base_prompts_draw_their_like_to_the_fallback(with_encoder, tmp_path, all_everyday_prompts):
    def some(seed):
        return [" ".join(filter(str.isdigit, text)) for text in tiny.prompts("math", 30, seed)]

    broad = {"math": [*FILES["math"][:20], *some(1)[:4]]}
    refit(with_encoder, prompts=broad, replace=True, out=tmp_path / "broad")
    with all_everyday_prompts():
        report = refit(tmp_path / "broad", prompts={"base": some(2)}, out=tmp_path / "out")
    before, after = (chances(tmp_path / name, some(3))["base"] for name in ("broad", "out"))
    assert after.mean() > max(0.5, before.mean())
    assert report.router.base_rate.total == 30 < report.router.taken("base").total
    assert f"base prompts, held out, {report.router.base_rate} fall back" in str(report)
    assert recipe_of(tmp_path / "out")["prompts"]["base"] == "path/to/base.jsonl"

    again = {"prompts": FEW["prompts"], "router": "centre", "out": tmp_path / "centre"}
    with pytest.raises(MediatorError, match="0 for base, which has 30"):
        refit(tmp_path / "out", **again)
    report = refit(tmp_path / "out", **again, replace=True)
    assert not report.router.base_prompts
    assert not (tmp_path / "centre" / "LICENSE-router.txt").exists()
    assert (report.router.encoder, recipe_of(tmp_path / "centre")["router"]) == (None, "centre")


def test_a_model_without_a_router_gets_one_and_then_another_encoder(
    tiny_merge, tiny_encoder, tmp_path, capsys
):
    source = tiny_merge("lossless", prompts=None)
    assert main(["route", str(source), "1+1"]) == 1
    assert "mediator refit" in capsys.readouterr().err
    lines = {name: tiny.prompts(name, 1)[0] for name in NAMES}
    report = refit(source, describe=lines, out=tmp_path / "one")
    assert inspect(source).find("no_router") and not report.find("no_router")
    refit(tmp_path / "one", router=tiny_encoder, out=tmp_path / "two")
    for name in ("one", "two"):
        model = load(tmp_path / name)
        assert nearest(model, [*lines.values()]) == [*lines]
        assert (model.router.encoder is None) == (name == "one")
        assert weight_files(tmp_path / name) == weight_files(source)
        assert "route=" not in published.snippet((tmp_path / name / "README.md").read_text())


def test_a_router_that_overruns_the_budget_earns_a_warning(tiny_merge, tmp_path):
    source, large = tiny_merge("auto"), save_encoder(tmp_path / "large", vocab_size=12_000)
    before, budget = inspect(source), recipe_of(source)["budget"]
    report = refit(source, **FEW, router=large, out=tmp_path / "over")
    [warning] = (note.text for note in report.find("over_budget"))
    on_disk = sum(path.stat().st_size for path in (tmp_path / "over").glob("*.safetensors*"))
    extra, raised = on_disk - before.model_bytes, recipe_of(tmp_path / "over")["budget"]
    assert budget < extra / before.model_bytes <= raised < extra / before.model_bytes + 0.001
    assert f"grew by {(on_disk - before.total_bytes) / 1e6:.2f} MB" in warning
    assert f"budget of {budget} ({budget * before.model_bytes / 1e6:.2f} MB)" in warning
    assert f"to {raised} ({extra / 1e6:.2f} MB)" in warning
    assert f"Warning: {warning}" in str(inspect(tmp_path / "over"))
    report = refit(tmp_path / "over", **FEW, router="centre", out=tmp_path / "back")
    assert not report.find("over_budget") and report.size <= 1 + budget


def test_format_1_is_upgraded_and_samples_as_it_did(tmp_path):
    old = shutil.copytree(FORMAT_1 / "auto", tmp_path / "old")
    generation = json.loads((old / "generation_config.json").read_text())
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 7}
    (old / "generation_config.json").write_text(json.dumps(generation | sampling))
    with pytest.raises(MediatorError, match="for code, qa too, since the model keeps no prompts"):
        refit(old, prompts={"math": FILES["math"]}, out=tmp_path / "new")
    report = refit(old, prompts=FILES, out=tmp_path / "new")
    before, after = load(old), load(tmp_path / "new")
    assert (after.config.format_version, after.router.kind) == (3, "trained")
    kept = [
        {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("router.")}
        for model in (before, after)
    ]
    torch.testing.assert_close(*kept, rtol=0, atol=0)
    assert nearest(after, PROMPTS[:2]) == ["math", "code"]
    assert report.router.off_topic and report.size <= 1 + recipe_of(tmp_path / "new")["budget"]
    written = []
    for model in (before, after):
        torch.manual_seed(0)
        written.append(model.generate(**batch(), route="code", max_new_tokens=6))
    assert torch.equal(*written)


@pytest.mark.parametrize("recipe", ["paper", "lora"])
def test_the_published_router_stays_that_router(recipe, tiny_merge, tmp_path):
    source = tiny_merge(recipe)
    swapped = FILES | {"math": FILES["code"], "code": FILES["math"]}
    refit(source, prompts=swapped, out=tmp_path / "out")
    model, earlier = load(tmp_path / "out"), load(source)
    assert model.config.router == earlier.config.router and model.router.kind == "mlp"
    assert model.config.temperature == earlier.config.temperature
    assert nearest(model, [texts[0] for texts in FILES.values()]) == ["code", "math", "qa"]
    assert weight_files(tmp_path / "out") == weight_files(source)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("auto", {}, "needs --corrections, --prompts, --describe or --router"),
        ("auto", {"prompts": {"maths": FILES["math"]}}, "Did you mean 'math'"),
        ("auto", {"prompts": FILES | {"qa": "gone.jsonl"}}, "prompts for qa"),
        ("auto", {"prompts": FILES, "budget": 1}, "unknown option"),
        ("auto", {"router": "centre"}, "for math, code, qa too"),
        ("auto", {"prompts": FILES, "router": "./gone"}, "the router's encoder"),
        ("paper", {"describe": {"math": "sums"}}, "recipe 'paper' would ignore it"),
        ("paper", {"prompts": {"math": FILES["math"]}}, "none for code, qa"),
        ("btx", {"prompts": FILES}, "no router to refit"),
    ],
)
def test_what_cannot_be_refitted_is_refused_and_leaves_nothing(source, options, cause, tmp_path):
    with pytest.raises(MediatorError, match=cause):
        refit(FORMAT_1 / source, **options, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_input_is_never_overwritten(tmp_path):
    model = shutil.copytree(FORMAT_1 / "auto", tmp_path / "model")
    with pytest.raises(MediatorError, match="is or contains the input"):
        refit(model, prompts=FILES, out=model, overwrite=True)
