"""Changing and exporting a merge whose base has no chat template, so a blend answers for it."""

import json
import statistics

import pytest
import tiny
from oracles import NAMES, QUICK, ids, load, shares
from published import read_card
from routers import beside_router
from transformers import AutoTokenizer

from mediator_hf import add, export, merge, refit, remove, score_routes

WRAPPER = "Question: {prompt}\nAnswer:"
OFF_TOPIC = "What should I cook for dinner tonight?"
OWN = {name: tiny.prompts(name, 12) for name in NAMES}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home, base, tokenizer = tmp_path_factory.mktemp("raw"), tiny.base_model(), tiny.tokenizer()
    tokenizer.chat_template = None
    tuned = {name: tiny.fine_tuned(base, name) for name in NAMES} | {"base": base}
    return {name: tiny.save(model, home / name, tokenizer) for name, model in tuned.items()}


@pytest.fixture(scope="module")
def merged(models, tmp_path_factory):
    """Merged with no router, which refit then gave it."""
    home, experts = tmp_path_factory.mktemp("merged"), {name: models[name] for name in NAMES[:2]}
    merge(base=models["base"], experts=experts, budget=beside_router(0.1), out=home / "bare")
    prompts = {name: OWN[name] for name in experts}
    refit(home / "bare", prompts=prompts, template=WRAPPER, out=home / "routed")
    return home / "routed"


def answering(folder):
    route = load(folder).route(ids(OFF_TOPIC))
    return {name: round(share, 2) for name, share in shares(route).items() if share}


def test_the_blend_follows_the_experts_that_are_there(merged, models, tmp_path):
    assert answering(merged) == {"math": 0.5, "code": 0.5}
    assert "an even blend of code, math." in read_card(merged)
    newcomer = {"expert": "qa", "source": models["qa"], "prompts": tiny.prompts("chat", 12)}
    add(merged, **newcomer, **QUICK, template=WRAPPER, out=tmp_path / "more")
    assert answering(tmp_path / "more") == dict.fromkeys(NAMES, 0.33)
    remove(merged, expert="math", out=tmp_path / "less")
    assert answering(tmp_path / "less") == {"base": 1}
    assert "cannot place go to base." in read_card(tmp_path / "less")


def test_an_unusual_prompt_is_led_by_its_expert_and_shared_with_the_others(merged):
    model, usual = load(merged), tiny.prompts("math", 20, seed=5)
    unusual = [f"{text} {OFF_TOPIC[:length]}" for text in usual[:4] for length in range(5, 40, 5)]

    def maths(texts):
        routes = [model.route(ids(text)) for text in texts]
        return [shares(own)["math"] for own in routes if own.reasons[0].leader == "math"]

    assert statistics.median(maths(usual)) == 1
    assert 0.5 < min(maths(unusual)) < 0.9
    model.config.top_k = 1
    assert set(maths(unusual)) == {1}


def test_base_prompts_go_to_the_expert_that_answers_for_the_base(merged, tmp_path):
    refit(merged, prompts={"base": tiny.prompts("chat", 20)}, out=tmp_path)
    route = load(tmp_path, fallback_blend={"code": 1}).route(ids(tiny.prompts("chat", seed=4)[0]))
    assert shares(route)["code"] == 1 and route.reasons[0].fell_back


def test_bare_prompts_later_do_not_lose_the_wrapper(merged, tmp_path):
    refit(merged, prompts={"math": OWN["math"]}, out=tmp_path)
    assert load(tmp_path).config.prompt_forms == load(merged).config.prompt_forms


def test_an_expert_that_is_replaced_by_a_chat_model_leaves_the_blend(merged, tiny_pool, tmp_path):
    newer = {"source": tiny_pool("llama").experts["math"], "prompts": OWN["math"], "chat": True}
    add(merged, expert="math", replace=True, **newer, **QUICK, out=tmp_path)
    assert load(tmp_path).config.prompt_forms[0]["chat_template"] == tiny.CHATML
    assert answering(tmp_path) == {"base": 1}


def test_conversations_are_scored_and_a_blend_counts_as_falling_back(merged, tmp_path):
    row = {"expert": "base", "messages": [{"role": "user", "content": OFF_TOPIC}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [scored] = score_routes(merged, tmp_path / "rows.jsonl").rows
    assert scored.right and scored.reason.fell_back and scored.reason.read == OFF_TOPIC


def test_an_exported_expert_writes_chat_messages_in_its_wrapper(merged, tmp_path):
    export(merged, expert="math", out=tmp_path)
    text = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        [{"role": "user", "content": "1+1"}], add_generation_prompt=True, tokenize=False
    )
    assert text == "Question: 1+1\nAnswer:"
