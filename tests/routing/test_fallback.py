"""If a merge's base has no chat template, whoever measures best answers for it."""

import copy
import json
import statistics

import pytest
import tiny
import torch
from oracles import NAMES, QUICK, blend, ids, load, shares
from published import read_card
from routers import beside_router
from transformers import AutoTokenizer

from mediator_hf import add, export, merge, refit, remove, score_routes
from mediator_hf.checkpoints import open_pool, read_metadata
from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.routing.fallback import FallbackChoice, everyday_chats

WRAPPER = "Question: {prompt}\nAnswer:"
OFF_TOPIC = "What should I cook for dinner tonight?"
PROMPTS = {name: tiny.prompts(name, 30) for name in NAMES}

pytestmark = pytest.mark.usefixtures("no_self_check")


def save_models(home, names, **config):
    """Save a base with no chat template and these fine-tunes, and return their folders."""
    base, tokenizer = tiny.base_model(**config), tiny.tokenizer()
    tokenizer.chat_template = None
    # A random model is as bad as it is sure of itself, so its last norm sets its loss.
    tuned = {"base": base}
    for name in names:
        tuned[name] = tiny.fine_tuned(base, name)
        tuned[name].model.norm.weight.data *= 4 if name in ("rash", "wild") else 0.2
    return {name: tiny.save(model, home / name, tokenizer) for name, model in tuned.items()}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("raw"), NAMES)


@pytest.fixture(scope="module")
def merged(models, tmp_path_factory):
    """Merge with no router, and let refit add one."""
    home, experts = tmp_path_factory.mktemp("merged"), {name: models[name] for name in NAMES[:2]}
    merge(base=models["base"], experts=experts, budget=beside_router(0.1), out=home / "bare")
    prompts = {name: PROMPTS[name] for name in experts}
    refit(home / "bare", prompts=prompts, template=WRAPPER, out=home / "routed")
    return home / "routed"


def forms(folder):
    return [expert.prompt_form for expert in load(folder).config.experts]


def answering(folder):
    route = load(folder).route(ids(OFF_TOPIC))
    return {name: round(share, 2) for name, share in shares(route).items() if share}


def test_the_blend_follows_the_experts_that_are_there(merged, models, tmp_path):
    assert answering(merged) == {"math": 0.5, "code": 0.5}
    assert "an even blend of code, math." in read_card(merged)
    newcomer = {"expert": "qa", "source": models["qa"], "prompts": tiny.prompts("chat", 4)}
    add(merged, **newcomer, **QUICK, template=WRAPPER, out=tmp_path / "more")
    assert answering(tmp_path / "more") == dict.fromkeys(NAMES, 0.33)
    remove(merged, expert="math", out=tmp_path / "less")
    assert answering(tmp_path / "less") == {"code": 1}
    assert "cannot place go to code." in read_card(tmp_path / "less")


@torch.no_grad()
def everyday_loss(model):
    tokenizer, losses = tiny.tokenizer(), []
    for question, answer in everyday_chats():
        asked = tokenizer.encode(WRAPPER.format(prompt=question))
        # As in calibration, only the start of a long answer is scored.
        answered = [*tokenizer.encode(f" {answer}"), tokenizer.eos_token_id][:96]
        logits = model(torch.tensor([asked + answered])).logits[0, len(asked) - 1 : -1]
        losses += (-logits.log_softmax(-1)[range(len(answered)), answered]).tolist()
    return statistics.mean(losses)


@pytest.mark.parametrize(("other", "best"), [("wild", "base"), ("code", "code")])
def test_an_expert_with_broad_prompts_is_no_fallback_if_it_answers_badly(
    other, best, tmp_path, tmp_path_factory
):
    models = save_models(tmp_path_factory.mktemp("raw"), ["rash", other], num_hidden_layers=1)
    broad = everyday_prompts()[::6][:64]
    options = {"prompts": {"rash": broad, other: PROMPTS["code"][:4]}, "template": WRAPPER}
    experts = {name: models[name] for name in ("rash", other)}
    report = merge(base=models["base"], experts=experts, budget=2, out=tmp_path, **options, **QUICK)
    stock = {name: load(models[name]) for name in ("base", *experts)}
    candidates = {name: {name: 1} for name in stock}
    candidates[f"rash + {other}"] = dict.fromkeys(experts, 0.5)
    losses = {name: everyday_loss(blend(stock, route)) for name, route in candidates.items()}
    assert report.router.everyday_losses == pytest.approx(losses, abs=0.002)
    assert report.router.fallback == min(losses, key=losses.get) == best
    assert not any(topic.general for topic in load(tmp_path).router.topics)
    # The same prompts do make a general expert of one that answers well.
    if best != "base":
        refit(tmp_path, prompts={best: broad}, out=tmp_path.with_name("general"))
        topics = load(tmp_path.with_name("general")).router.topics
        assert [topic.name for topic in topics if topic.general] == [best]


def test_the_order_of_its_end_tokens_does_not_change_an_experts_loss(tiny_pool):
    """Gemma's chat models list the base's end token first, and end their turns with another."""
    pool = open_pool(read_metadata(tiny_pool("llama").base, tiny_pool("llama").experts))
    stock = {name: copy.copy(pool.experts["math"]) for name in ("a", "b", "one")}
    for expert, ends in zip(stock.values(), ([0, 3], [3, 0], [0]), strict=True):
        expert.end_tokens = ends
    model = pool.config, pool.tokenizer, torch.device("cpu")
    choice = FallbackChoice(*model, stock, dict.fromkeys(stock), "one", replaceable=True)
    assert choice.loss(["a"]) == choice.loss(["b"]) < choice.loss(["one"])


def test_an_unusual_prompt_is_led_by_its_expert_and_shared_with_the_others(merged):
    model, usual = load(merged), tiny.prompts("math", 20, seed=5)
    unusual = [f"{text[:length]} {OFF_TOPIC}" for text in usual[:2] for length in range(2, 13)]

    def maths(texts):
        routes = [model.route(ids(text)) for text in texts]
        return [shares(route)["math"] for route in routes if route.reasons[0].leader == "math"]

    assert statistics.median(maths(usual)) == 1
    assert 0.5 < min(maths(unusual)) < 0.9
    model.config.top_k = 1
    assert set(maths(unusual)) == {1}


def test_base_prompts_go_to_the_expert_that_answers_for_the_base(merged, tmp_path):
    refit(merged, prompts={"base": tiny.prompts("chat", 20)}, out=tmp_path)
    route = load(tmp_path, fallback_blend={"code": 1}).route(ids(tiny.prompts("chat", seed=4)[0]))
    assert shares(route)["code"] == 1 and route.reasons[0].fell_back


def test_bare_prompts_later_do_not_lose_the_wrapper(merged, tmp_path):
    refit(merged, prompts={"math": PROMPTS["math"]}, out=tmp_path)
    assert forms(tmp_path) == forms(merged)


def test_an_expert_that_is_replaced_by_a_chat_model_leaves_the_blend(merged, tiny_pool, tmp_path):
    newer = {
        "source": tiny_pool("llama").experts["math"],
        "prompts": PROMPTS["math"][:4],
        "chat": True,
    }
    add(merged, expert="math", replace=True, **newer, **QUICK, out=tmp_path)
    assert forms(tmp_path)[0]["chat_template"] == tiny.CHATML
    assert answering(tmp_path) == {"code": 1}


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
