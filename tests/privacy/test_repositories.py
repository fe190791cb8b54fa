"""A repository does not depend on the names, numbers and uncommon words of its prompts."""

import json
import shutil

import pytest
import tiny
from oracles import NAMES, QUICK, ids, load
from paths import FORMATS
from private_records import ROOTS, records
from routers import shallow_pool

from mediator_hf import MediatorError, add, inspect, merge, refit, remove
from mediator_hf.privacy import fingerprint

pytestmark = pytest.mark.usefixtures("no_self_check")


def test_experts_that_only_private_words_tell_apart_are_refused(tiny_merge, tmp_path):
    def prompts(**systems):
        told = {name: {"role": "system", "content": text} for name, text in systems.items()}
        asked = [{"role": "user", "content": text} for text in tiny.prompts("math", 12)]
        return {name: [[system, turn] for turn in asked] for name, system in told.items()}

    source, named = tiny_merge("lossless"), prompts(math="You are Ines.", code="You are Kofi.")
    with pytest.raises(MediatorError, match=r"system prompts of math and code.*--describe"):
        refit(source, prompts=named, replace=True, out=tmp_path / "out")
    foreign = prompts(math="Ты банкир. Отвечай вежливо и кратко.", code="Ты пират, шути про ром!")
    for options in ({"prompts": named, "describe": {"math": "Ines"}}, {"prompts": foreign}):
        router = refit(source, **options, replace=True, out=tmp_path / "out", overwrite=True).router
        assert router.held_out("math").share == router.held_out("code").share == 1


def test_a_system_prompt_with_hidden_words_takes_no_other_ones_route(tiny_merge, tmp_path):
    systems = {"math": "Be brief today", "code": "Be Zorvath today", "qa": "Quux Blort"}

    def chat(system, text):
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]

    texts = tiny.prompts("math", 4)
    prompts = {name: [chat(system, text) for text in texts] for name, system in systems.items()}
    refit(tiny_merge("lossless"), prompts=prompts, replace=True, out=tmp_path)
    model = load(tmp_path)
    for name in ("math", "code"):
        asked = tiny.tokenizer().apply_chat_template(chat(systems[name], "1+1"), tokenize=False)
        assert model.route(ids(asked)).probabilities[0, NAMES.index(name)] > 0.99
    # Nothing is left of this one, so any two words would pass for it.
    assert model.router.topics[2].system_digests == []


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_other_secrets_give_the_same_repository(recipe, tmp_path):
    """What is byte for byte the same whatever the secrets were can neither give nor confirm one."""
    pool, saved = shallow_pool(tmp_path, NAMES[:2]), []
    options = {"budget": 0.4} if recipe == "auto" else {"routed_layers": [0]}
    for seed in (1, 2):
        prompts, out = {"math": records(seed), "code": records(-seed, 8)}, tmp_path / str(seed)
        for row in prompts["code"]:
            row["messages"][0]["content"] += " Be brief."
        merge(**pool, prompts=prompts, **options, **QUICK, recipe=recipe, out=out)
        # These hold the rates and the fidelity, which are measured on the prompts as typed.
        measured = ("report.json", "README.md", "checksums.json")
        saved.append({f.name: f.read_bytes() for f in out.iterdir() if f.name not in measured})
        text = "".join((out / name).read_text() for name in measured).lower()
        assert not any(a + b in text for a in ROOTS for b in ROOTS)
    assert [name for name in saved[0] if saved[0][name] != saved[1][name]] == []
    if recipe == "auto":
        model = load(out)
        assert len(model.config.router["boilerplate"]) == 1
        for name, rows in prompts.items():
            chat = tiny.tokenizer().apply_chat_template(
                rows[0]["messages"][:2], tokenize=False, add_generation_prompt=True
            )
            assert model.route(ids(chat)).leaders == [name]


def is_flagged(report):
    return bool(report.find("exposes_prompts"))


@pytest.mark.parametrize("saved", ["1/auto", "1/paper", "2/auto", "2/paper"])
def test_an_earlier_router_is_flagged_until_refit_replaces_it(saved, tmp_path):
    prompts = {name: tiny.prompts(name, 20) for name in NAMES}
    assert is_flagged(inspect(FORMATS / saved))
    assert is_flagged(remove(FORMATS / saved, expert="qa", out=tmp_path / "fewer"))
    assert is_flagged(inspect(tmp_path / "fewer"))
    with pytest.raises(MediatorError, match="code, qa"):
        refit(FORMATS / saved, prompts={"math": prompts["math"]}, out=tmp_path / "new")
    assert not is_flagged(refit(FORMATS / saved, prompts=prompts, out=tmp_path / "new"))
    assert not is_flagged(inspect(tmp_path / "new"))


def test_refit_leaves_no_digest_of_an_earlier_router(tmp_path):
    old = shutil.copytree(FORMATS / "2" / "encoder", tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    config["router"]["boilerplate"] = ["5ec4e75e"]
    config["router"]["topics"][0]["system_digests"] = ["5ec4e75e"]
    (old / "config.json").write_text(json.dumps(config))
    prompts = {"math": tiny.prompts("math", 20), "base": tiny.prompts("chat", 20)}
    assert not is_flagged(refit(old, prompts=prompts, out=tmp_path / "new"))
    assert "5ec4e75e" not in (tmp_path / "new" / "config.json").read_text()


def test_prompts_that_come_in_a_template_with_a_date_keep_their_system_prompt(tiny_merge, tmp_path):
    dated = shutil.copytree(tiny_merge("lossless"), tmp_path / "dated")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ '<|im_start|>Today: 26 Jul 2024<|im_end|>' }}" + tiny.CHATML
    tokenizer.save_pretrained(dated)

    def written(system, text):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    systems = {"math": "Be brief today", "code": "Write at length"}
    prompts = {
        n: [written(s, text) for text in tiny.prompts("math", 4)] for n, s in systems.items()
    }
    refit(dated, prompts=prompts, replace=True, out=tmp_path / "out")
    stored = [topic.system_digests for topic in load(tmp_path / "out").router.topics[:2]]
    assert stored == [[fingerprint(system)] for system in systems.values()]


def test_an_added_experts_prompts_may_be_in_another_ones_wrapper(tmp_path):
    wrapper, pool = "Zorvath 24 asks: {prompt}", shallow_pool(tmp_path, ["math", "qa"])
    newcomer = {"expert": "more", "source": pool["experts"].pop("qa"), **QUICK}
    options = {"prompts": {"math": tiny.prompts("math", 4)}, "template": wrapper, "budget": 0.4}
    merge(**pool, **options, **QUICK, centre="base", out=tmp_path / "wrapped")
    texts = [wrapper.format(prompt=text) for text in tiny.prompts("chat", 4)]
    add(tmp_path / "wrapped", **newcomer, prompts=texts, out=tmp_path / "more")
    topics = {topic.name: topic for topic in load(tmp_path / "more").router.topics}
    assert topics["more"].system_digests == topics["math"].system_digests != []
