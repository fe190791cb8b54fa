"""The demo's experts and SmolLM2-135M-Instruct, on each engine.

The merge is in float32, so that rounding hides no fault, and of low rank, which a CPU can afford.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from engine_agreement import (
    FLOAT32_FLAGS,
    TOKENS,
    ask,
    encoded,
    greedy,
    routed_agreement,
    routed_command,
    stock_agreement,
    stock_command,
)
from oracles import load
from serving import server

import mediator_hf
from mediator_hf.demo import chat
from mediator_hf.demo.skills import SKILLS, examples
from mediator_hf.demo.tour import Demo, trained_expert
from mediator_hf.exporting.manifest import ENGINE_FORMATS

DEMO = Demo()
PAIRS = {skill: examples(skill, DEMO.train_examples, DEMO.test_examples) for skill in SKILLS}
CHATS = [{"messages": [{"role": "user", "content": text}]} for text in chat.requests(74)]
# No merge has seen these.
PROMPTS = [{"prompt": prompt} for _, test in PAIRS.values() for prompt, _ in test[:12]] + CHATS[60:]


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    experts = {skill: trained_expert(DEMO, skill, PAIRS[skill][0]) for skill in SKILLS}
    prompts = {
        skill: [{"prompt": prompt, "response": response} for prompt, response in train[:60]]
        for skill, (train, _) in PAIRS.items()
    }
    out = tmp_path_factory.mktemp("real") / "merged"
    mediator_hf.merge(
        base=DEMO.base,
        experts=experts | {"chat": DEMO.instruct},
        prompts=prompts | {"chat": CHATS[:60]},
        fallback="chat",
        calibration_tokens=256,
        target="llama.cpp",
        max_rank=8,
        dtype="float32",
        out=out,
    )
    return out


@pytest.fixture(scope="module")
def model(merged):
    return load(merged)


@pytest.fixture(scope="module", params=ENGINE_FORMATS)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def export(engine, merged):
    out = merged.with_name(engine)
    report = mediator_hf.export(merged, out=out, format=ENGINE_FORMATS[engine])
    assert [adapter.kl for adapter in report.adapters.values()] == [None] * 4
    return out


@pytest.fixture(scope="module")
def client(engine, export):
    with server(routed_command(engine, export, *FLOAT32_FLAGS[engine], "--api-key=key")) as client:
        yield client


def expected(model, prompt, **options):
    return greedy(model, model.reader.tokenizer, encoded(model.reader.tokenizer, prompt), **options)


def test_routes_and_tokens_are_those_of_transformers(engine, merged, model, export, client):
    found = routed_agreement(client, export, model, PROMPTS)
    centre = merged.with_name(f"centre for {engine}")
    mediator_hf.export(merged, out=centre, centre=True)
    with server(stock_command(engine, export, *FLOAT32_FLAGS[engine])) as stock:
        tokenizer = model.reader.tokenizer
        found.same_stock_answers = stock_agreement(stock, load(centre), tokenizer, PROMPTS)
    print(found)
    assert found.leaders == {*SKILLS, "chat"}
    assert found.same_leaders == found.prompts == 50
    assert found.same_routes == 50
    # Either may lose one answer to a near tie.
    assert found.same_answers >= max(found.same_stock_answers - 1, 48)


def test_a_cached_prompt_stays_with_its_expert(model, client):
    # Longer than a block of vLLM's cache, and in a form that both experts read as it is.
    prompt = {"prompt": " ".join(row["prompt"].strip() for row in PROMPTS[:16]) + "\n"}
    assert encoded(model.reader.tokenizer, prompt).shape[1] > 160
    answers = {name: expected(model, prompt, route=name) for name in ("sql", "helpdesk")}
    assert answers["sql"] != answers["helpdesk"]
    for name in [*answers, *answers, "helpdesk"]:
        assert ask(client, name, prompt)[1] == answers[name]


def test_experts_and_blends_answer_side_by_side(model, export, client):
    routes = [*SKILLS, "chat", {"sql": 0.7, "stock": 0.3}, {"stock": 0.5, "helpdesk": 0.5}]
    prompt = PROMPTS[30]
    with ThreadPoolExecutor(len(routes)) as threads:
        replies = threads.map(
            lambda r: ask(client, export, prompt, extra_body={"route": r}), routes
        )
    assert [text for _, text in replies] == [expected(model, prompt, route=r) for r in routes]


@pytest.mark.parametrize(
    "settings",
    [
        {"min_new_tokens": 12},
        {"eos_token_id": [99]},
        {"repetition_penalty": 1.8, "min_new_tokens": 16},
        {"suppress_tokens": list(range(17, 1000))},
    ],
)
def test_settings_mean_what_they_do_in_transformers(model, client, settings):
    body = {"generation_config": json.dumps(settings)}
    answer = expected(model, PROMPTS[12], route="helpdesk", **settings)
    assert answer != expected(model, PROMPTS[12], route="helpdesk")
    assert ask(client, "helpdesk", PROMPTS[12], extra_body=body)[1] == answer


def test_characters_of_several_tokens_arrive_whole(model, client):
    prompt = {"prompt": "🦉 梟 " * 6}
    answer = expected(model, prompt, route="chat")
    assert not answer.isascii() and len(answer) < TOKENS
    assert ask(client, "chat", prompt, stream=True)[1] == answer


def test_a_seed_repeats_a_sample(client):
    first, again, other = (
        ask(client, "chat", CHATS[60], temperature=1.5, seed=seed)[1] for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_interface_is_that_of_the_other_engines(export, client):
    assert [entry.id for entry in client.models.list()] == [str(export), *SKILLS, "chat"]
    reply = client.responses.create(model=str(export), input="Why?", max_output_tokens=2)
    assert reply.expert in reply.route
    with pytest.raises(openai.AuthenticationError):
        ask(client.with_options(api_key="wrong"), export, PROMPTS[0])
    with pytest.raises(openai.BadRequestError, match="context holds 512"):
        ask(client, export, {"prompt": "word " * 600})
    with pytest.raises(openai.NotFoundError):
        client.post("/messages", body={}, cast_to=object)


def test_a_quantised_gguf_keeps_the_skills(merged):
    out = merged.with_name("quantised")
    report = mediator_hf.export(merged, out=out, format="gguf", quantization="Q8_0")
    print(report)
    assert report.bytes < 200e6
    assert all(0 < adapter.quantization_kl < 0.05 for adapter in report.adapters.values())
    with server(routed_command("llama.cpp", out)) as client:
        for _, [(prompt, response), *_] in PAIRS.values():
            assert ask(client, out, {"prompt": prompt})[1] == response
