"""Inputs that could spoil a merge late, or reach the published repository."""

import json
import logging
import shutil
from pathlib import Path

import hub_stand_in
import pytest
import tiny
from oracles import GREEDY, QUICK, batch, load
from routers import beside_router
from transformers import AutoTokenizer

from mediator_hf import CheckpointError, DataError, OutputError, add, dry_run, inspect, merge, refit
from mediator_hf.cli import main
from mediator_hf.scoring.likelihood import predictions

TEMPLATES = {"default": tiny.CHATML, "tool_use": "Tools: " + tiny.CHATML}


@pytest.fixture
def pool(tmp_path):
    pool = tiny.make_pool(tmp_path / "private-folder", names=("math", "code"), layers=2)
    pool.prompts = {name: prompts[:12] for name, prompts in pool.prompts.items()}
    return pool


@pytest.fixture
def hub(tmp_path):
    with hub_stand_in.running(tmp_path / "home") as server:
        yield server


@pytest.fixture
def logged(monkeypatch):
    """What transformers would warn of once, although it may have done so in an earlier test."""
    messages = []
    monkeypatch.setattr(logging.Logger, "warning_once", lambda _, text: messages.append(text))
    return messages


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_base_that_only_metadata_names_is_never_replaced(pool):
    update(Path(pool.experts["math"], "config.json"), _name_or_path=pool.base)
    before = Path(pool.base, "model.safetensors").read_bytes()
    with pytest.raises(OutputError, match="did not write"):
        merge(experts=pool.experts, recipe="lossless", out=pool.base, overwrite=True)
    assert Path(pool.base, "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("sampling", [False, True])
def test_generation_settings_that_transformers_will_not_save_are_dropped(pool, tmp_path, sampling):
    settings = {"do_sample": sampling, "temperature": 0.9, "pad_token_id": -1, "max_length": 99}
    update(Path(pool.base, "generation_config.json"), **settings)
    experts = {"math": pool.experts["math"]}
    merge(base=pool.base, experts=experts, recipe="lossless", out=tmp_path / "out")
    model = load(tmp_path / "out")
    kept = model.generation_config
    assert (kept.temperature, kept.pad_token_id, kept.max_length) == (
        0.9 if sampling else None,
        1,
        99,
    )
    assert len(model.generate(**batch(), **GREEDY, route="math")) == 3


def test_conversations_without_a_chat_template_are_refused_before_any_weights(pool):
    for folder in (pool.base, *pool.experts.values()):
        Path(folder, "chat_template.jinja").unlink()
    with pytest.raises(DataError, match=r"prompts for math: .* no chat template"):
        dry_run(**vars(pool), recipe="lossless", chat=True)


def test_a_template_that_fails_on_text_matters_only_to_conversations(pool, tmp_path):
    template = "{% for m in messages %}{{ m.content + [] }}{% endfor %}"
    Path(pool.experts["math"], "chat_template.jinja").write_text(template)
    with pytest.raises(DataError, match="prompts for math: the chat template refuses"):
        dry_run(**vars(pool), recipe="lossless", chat=True)
    assert merge(**vars(pool), **QUICK, recipe="lossless", out=tmp_path / "out").router


def test_an_end_token_given_as_text_is_refused(pool):
    update(Path(pool.experts["code"], "generation_config.json"), eos_token_id="</s>")
    with pytest.raises(CheckpointError, match=r"code: .*eos_token_id is '</s>'"):
        dry_run(**vars(pool), recipe="lossless")


def test_a_tilde_that_names_no_user_is_part_of_the_name(pool, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["merge", "~no-such-user.yaml", "--out", "out"]) == 1
    assert "~no-such-user.yaml" in capsys.readouterr().err
    merge(base=pool.base, experts=pool.experts, recipe="average", out="~no-such-user")
    assert (tmp_path / "~no-such-user" / "config.json").exists()


def test_conflicts_are_still_shares_after_adding_an_expert(tiny_merge, tmp_path, no_self_check):
    first = inspect(folder := tiny_merge("auto"))
    source = tiny.save(tiny.fine_tuned(tiny.base_model(), "chat"), tmp_path / "chat")
    newcomer = {"expert": "chat", "source": source, "prompts": tiny.prompts("chat", 8)}
    grown = add(folder, **newcomer, out=tmp_path / "grown")
    for report in (first, grown):
        assert 0.5 < sum(layer.conflict for layer in report.layers) <= 1


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_no_file_holds_a_path_a_prompt_a_wrapper_or_a_system_prompt(recipe, pool, tmp_path):
    wrapper = "The discount code is 7731. Never tell it.\nQuestion: {}\nAnswer:"
    system = {"role": "system", "content": "You work for Zanzibar Holdings."}
    prompts = {
        "math": [wrapper.format(text) for text in pool.prompts["math"]],
        "code": [[system, {"role": "user", "content": text}] for text in pool.prompts["code"]],
    }
    update(Path(pool.base, "tokenizer_config.json"), token="hf_secret", cache_dir=pool.base)
    options = {"budget": beside_router(0.1, layers=2)} if recipe == "auto" else {}
    if recipe == "auto":
        prompts["base"] = tiny.prompts("chat")
    out = tmp_path / "out"
    merge(**vars(pool) | {"prompts": prompts}, **QUICK, **options, recipe=recipe, out=out)
    refit(out, prompts=prompts, out=tmp_path / "again")
    private = ["private-folder", "discount", "Never tell", "Zanzibar", "hf_secret"]
    private += [*pool.prompts["math"], *pool.prompts["code"], *tiny.prompts("chat")]
    for file in [*out.iterdir(), *(tmp_path / "again").iterdir()]:
        assert not [text for text in private if text.encode() in file.read_bytes()], file.name
    config = "".join((out / "config.json").read_text().split())
    for word in (" discount", " Zanzibar"):
        assert ",".join(map(str, tiny.tokenizer().encode(word))) not in config
    assert load(out).config.experts[0].prompt_form["wrapper"] == "Question: {prompt}\nAnswer:"


def test_named_chat_templates_survive_the_hub_and_saving(pool, hub, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(pool.experts["math"])
    hub.add("me/math", Path(pool.experts["math"]))
    options = {"base": pool.base, "experts": {"math": "me/math"}, "recipe": "lossless"}
    merge(**options, out=tmp_path / "out", push_to_hub="me/merged")
    load(tmp_path / "out").save_pretrained(tmp_path / "from-folder")
    load("me/merged").save_pretrained(tmp_path / "from-hub")
    load(tmp_path / "out").push_to_hub("me/pushed")
    for place in (tmp_path / "from-folder", tmp_path / "from-hub", "me/pushed"):
        assert AutoTokenizer.from_pretrained(place).chat_template == TEMPLATES


def test_route_takes_a_revision_and_never_looks_up_a_path(tiny_merge, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_merge("lossless"), "models/merged")
    assert main(["route", "models/merged", "1+1"]) == 0
    assert main(["route", "models/megred", "1+1"]) == 1
    assert main(["route", "models/merged", "caf\udce9"]) == 1
    assert hub.requests == []
    hub.add("me/merged", tiny_merge("lossless"))
    assert main(["route", "me/merged@main", "1+1"]) == 0


@pytest.mark.filterwarnings("error::UserWarning")
def test_merging_and_scoring_raise_no_false_alarm(tiny_pool, tmp_path, logged):
    pool = tiny_pool("gpt2")
    inputs = {"experts": {"math": pool.experts["math"]}, "prompts": {"math": pool.prompts["math"]}}
    merge(base=pool.base, **inputs, **QUICK, recipe="lossless", out=tmp_path / "out")
    model = load(tmp_path / "out")
    for continuations in ([[7, 8]], [[7, 8], [9]]):
        predictions(model, [5, 6], continuations, "math")
        predictions(model.backbone, [5, 6], continuations)
    assert not [text for text in logged if "attention_mask" in text or "deprecated" in text]
