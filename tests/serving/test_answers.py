"""The real openai client gets the answers that the stock fine-tunes write."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import speaking
import torch
from openai.types import Model
from oracles import blend, load
from servers import (
    CHAT,
    LENGTH,
    MATH,
    configured,
    expert_text,
    fetch,
    in_process,
    metric,
    penalised,
    served,
    text,
)

from mediator_hf.serving.preparation import Preparer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def test_concurrent_and_streamed_requests_get_their_own_experts(client):
    cases = [(name, stream) for stream in (False, True) for name in speaking.SYSTEMS]

    def ask(case):
        return served(client, speaking.chat(case[0]), stream=case[1], seed=0)

    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(ask, cases))
    for (name, _), reply in zip(cases, replies, strict=True):
        assert (
            reply
            == expert_text(name, speaking.chat(name))
            != expert_text("base", speaking.chat(name))
        )


def test_an_experts_name_forces_it_and_is_listed(client):
    assert [model.id for model in client.models.list()] == ["merged", *speaking.EXPERTS]
    entry = Model.model_validate(client.models.retrieve("qa").to_dict())
    assert (entry.id, entry.owned_by, entry.parent, entry.max_model_len) == (
        "qa",
        "mediator",
        "merged",
        512,
    )
    assert entry.created == int(speaking.merged().stat().st_mtime)
    for name in ("code", "base"):
        assert served(client, MATH, name) == expert_text(name, MATH)
    prompt = speaking.expert_prompt("code", MATH)
    reply = client.completions.create(model="code", prompt=prompt, max_tokens=LENGTH)
    assert reply.choices[0].text == expert_text("code", MATH)
    reply = client.responses.create(model="code", input=MATH, max_output_tokens=LENGTH)
    assert reply.output_text == expert_text("code", MATH)
    with pytest.raises(openai.NotFoundError, match=r"Unknown model 'poet'.*merged, math, code"):
        served(client, MATH, "poet")


@pytest.mark.parametrize("stream", [False, True])
def test_every_reply_names_its_experts(client, stream):
    prompt, options = speaking.expert_prompt("math", MATH), {"model": "merged", "stream": stream}
    replies = [
        client.chat.completions.create(messages=MATH, max_tokens=3, **options),
        client.completions.create(prompt=prompt, max_tokens=3, **options),
        client.responses.create(input=MATH, max_output_tokens=3, **options),
    ]
    if stream:
        *chunks, events = map(list, replies)
        responses = [event.response for event in events if hasattr(event, "response")]
        replies = [*chunks[0], *chunks[1], *responses]
        assert responses[-1].output_text == expert_text("math", MATH, max_new_tokens=3)
    for reply in replies:
        assert (reply.model, reply.expert, reply.route) == ("merged", "math", {"math": 1.0})


def test_a_route_blends(client):
    stock = blend(
        {name: speaking.stock(name) for name in speaking.EXPERTS}, {"math": 0.75, "qa": 0.25}
    )
    prompt = speaking.encoded(speaking.expert_prompt("math", MATH))
    expected = text(speaking.answers(stock, prompt, max_new_tokens=LENGTH)[0])
    route = {"qa": 1, "math": 3}
    reply = client.chat.completions.create(
        model="merged", messages=MATH, max_tokens=LENGTH, extra_body={"route": route}
    )
    assert reply.choices[0].message.content == expected != expert_text("math", MATH)
    assert list(reply.route.items()) == [("math", 0.75), ("qa", 0.25)]
    assert served(client, MATH, **configured(route=route)) == expected


def test_an_expert_samples_in_its_own_way_unless_the_request_says_otherwise(client):
    messages = speaking.chat("chat")
    # The model's own value is a choice too, when a request makes it.
    cases = [({}, {}), ({"temperature": 1.0},) * 2, ({"temperature": 0}, {"do_sample": False})]
    expected = [expert_text("chat", messages, **settings) for _, settings in cases]
    assert [served(client, messages, seed=0, **asked) for asked, _ in cases] == expected
    assert len(set(expected)) == len(cases)


def first_token():
    return speaking.expert_answer("math", MATH)[0]


SAMPLING = {"do_sample": True, "top_k": 0}
HOT = SAMPLING | {"temperature": 2.0}
SETTINGS = {
    "temperature": lambda: ({"temperature": 0.9}, SAMPLING | {"temperature": 0.9}),
    "top_p": lambda: ({"top_p": 0.9}, SAMPLING | {"top_p": 0.9}),
    "min_p": lambda: (configured(min_p=0.05), SAMPLING | {"min_p": 0.05}),
    "top_k": lambda: (configured(top_k=9), SAMPLING | {"top_k": 9}),
    "min_p as a field": lambda: ({"extra_body": {"min_p": 0.05}}, SAMPLING | {"min_p": 0.05}),
    "top_k as a field": lambda: ({"extra_body": {"top_k": 9}}, SAMPLING | {"top_k": 9}),
    "no top_k": lambda: ({"extra_body": {"top_k": -1}}, SAMPLING),
    "repetition as a field": lambda: (
        {"extra_body": {"repetition_penalty": 0.3}},
        {"repetition_penalty": 0.3},
    ),
    "a field over the config": lambda: ({"temperature": 2} | configured(do_sample=False), HOT),
    "repetition": lambda: (None, {"repetition_penalty": 0.3}),
    "bias": lambda: ({"logit_bias": {"70": 3}}, {"sequence_bias": [[[70], 3.0]]}),
    "two biases": lambda: (
        {"logit_bias": {"70": 2}} | configured(sequence_bias=[[[70], 2]]),
        {"sequence_bias": [[[70], 4.0]]},
    ),
    "suppress": lambda: (None, {"suppress_tokens": [first_token()]}),
    "bad words": lambda: (None, {"bad_words_ids": [speaking.expert_answer("math", MATH)[:2]]}),
    "end": lambda: (None, {"eos_token_id": first_token()}),
    "beams": lambda: (None, {"num_beams": 3}),
    "sampled beams": lambda: (None, SAMPLING | {"num_beams": 2}),
    "typical": lambda: (configured(typical_p=0.6), SAMPLING | {"typical_p": 0.6}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_mean_what_they_mean_to_generate(client, name):
    fields, settings = SETTINGS[name]()
    expected = expert_text("math", MATH, **settings)
    assert expected != expert_text("math", MATH)
    assert served(client, MATH, seed=0, **fields or configured(**settings)) == expected


@pytest.mark.parametrize("settings", [{}, {"max_time": 600}], ids=["batched", "alone"])
def test_penalties_are_additive_and_count_written_tokens_only(client, settings):
    prompt = speaking.expert_prompt("math", MATH)
    ids, cases = speaking.TOKENIZER.encode(prompt), [(0, 0), (0.3, 0), (0, -0.6), (-1, 2)]
    expected = [text(penalised(speaking.stock("math"), ids, 20, *c, {0: -99})) for c in cases]
    assert len(set(expected)) == len(cases)
    for (frequency, presence), answer in zip(cases, expected, strict=True):
        fields = {"frequency_penalty": frequency, "presence_penalty": presence, "max_tokens": 20}
        assert (
            served(client, MATH, logit_bias={0: -99}, **fields, **configured(**settings)) == answer
        )


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_answers_has_the_next_seed(client, stream):
    messages, texts = speaking.chat("chat"), ["", "", ""]
    options = {"model": "merged", "messages": messages, "max_tokens": LENGTH, "temperature": 1.0}
    reply = client.chat.completions.create(**options, n=3, seed=0, stream=stream)
    for choice in (choice for part in (reply if stream else [reply]) for choice in part.choices):
        texts[choice.index] += (choice.delta if stream else choice.message).content or ""
    assert texts == [served(client, messages, temperature=1.0, seed=seed) for seed in range(3)]
    assert texts[0] == expert_text("chat", messages, temperature=1.0) and len(set(texts)) == 3


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_prompt_of_a_list_has_its_own_route(client, as_ids):
    names = ["math", "code", "qa"]
    texts = [speaking.expert_prompt("base", speaking.chat(name)) for name in names]
    prompts = speaking.TOKENIZER(texts)["input_ids"] if as_ids else texts
    options = {"model": "merged", "max_tokens": LENGTH}
    reply = client.completions.create(prompt=prompts, n=2, **options)
    expected = [(name, expert_text(name, speaking.chat(name))) for name in names for _ in "12"]
    assert [(choice.expert, choice.text) for choice in reply.choices] == expected
    assert [choice.index for choice in reply.choices] == [*range(6)]
    alone = [client.completions.create(prompt=prompt, **options).usage for prompt in prompts]
    assert reply.usage.prompt_tokens == sum(usage.prompt_tokens for usage in alone)
    assert reply.usage.completion_tokens == 2 * sum(usage.completion_tokens for usage in alone)
    chunks = client.completions.create(prompt=prompts, stream=True, **options)
    assert {(chunk.choices[0].index, chunk.expert) for chunk in chunks} == {*enumerate(names)}


@pytest.mark.parametrize("expert", ["math", "code", "base"])
def test_an_assistants_message_is_continued_in_its_experts_form(client, expert):
    begun = {"role": "assistant", "content": " 12+"}
    prompt = speaking.encoded(speaking.expert_prompt(expert, MATH) + begun["content"])
    expected = text(speaking.answers(speaking.stock(expert), prompt, max_new_tokens=LENGTH)[0])
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert served(client, [*MATH, begun], expert, extra_body=fields) == expected
    assert served(client, [*MATH, begun], expert) != expected


def test_max_length_counts_the_prompt(client):
    fields = {"model": "base", "prompt": "12", **configured(max_length=7, min_new_tokens=5)}
    assert client.completions.create(**fields).usage.total_tokens == 7


def test_a_minimum_length_outlasts_the_end_token(client):
    settings = {"eos_token_id": first_token(), "min_new_tokens": 4}
    assert served(client, MATH, **configured(**settings)) == expert_text("math", MATH, **settings)


def test_a_whole_generation_config_is_understood(client, model):
    config = type(model.generation_config)(repetition_penalty=0.3, use_cache=True, num_beams=1)
    whole = {"generation_config": config.to_json_string(use_diff=False)}
    assert served(client, MATH, extra_body=whole) == expert_text(
        "math", MATH, repetition_penalty=0.3
    )


def test_sampling_without_a_seed_varies(client):
    assert served(client, MATH, temperature=2) != served(client, MATH, temperature=2)


def test_the_context_bounds_the_answer(client):
    prompt, options = "a" + "\n" * 500, {"model": "math", "logit_bias": {"0": -100}}
    for limit in ({}, {"max_tokens": 10**30}):
        reply = client.completions.create(prompt=prompt, **options, **limit)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.*context holds 512"):
        client.completions.create(prompt=prompt + "\n" * 11, **options)


def test_what_other_clients_send(client):
    ready = client.post(f"{client.base_url.join('/load_model')}", body={}, cast_to=str)
    assert '"status":"ready"' in ready
    turns = [{"role": "assistant", "content": None}, {"role": "user", "content": "a"}]
    options = {"max_tokens": 1, "extra_body": {"generation_config": '{"route": ["code"]}'}}
    assert (
        client.chat.completions.create(model="merged", messages=turns, **options).expert == "code"
    )
    with pytest.raises(openai.BadRequestError, match="keeps no conversations"):
        client.responses.create(model="merged", input="a", previous_response_id="resp_1")


def test_metrics_count_by_expert(client):
    names = ("requests_total", "prompt_tokens_total", "generation_tokens_total")
    names += ("route_weight_total", "time_to_first_token_seconds_count", "requests_in_progress")

    def counts():
        return torch.tensor([[metric(client, n, expert=e) for n in names] for e in ("code", "qa")])

    before, errors = counts(), metric(client, "errors_total", status="400")
    served(client, MATH, max_tokens=3, extra_body={"route": {"code": 3, "qa": 1}})
    read = len(speaking.TOKENIZER.encode(speaking.expert_prompt("code", MATH)))
    assert (counts() - before).tolist() == [[1, read, 3, 0.75, 1, 0], [0, 0, 0, 0.25, 0, 0]]
    fetch(client, CHAT, "{")
    assert metric(client, "errors_total", status="400") == errors + 1


def test_a_model_with_no_router_serves_its_experts_by_name(tmp_path):
    source = speaking.merged(routed=False)
    folder, answer = speaking.with_end_tokens(source, tmp_path, "code", MATH)
    model = load(folder)
    # A merge with neither a router nor prompt forms loads no tokenizer.
    model.reader = None
    assert Preparer("merged", model, speaking.TOKENIZER).chooser.router is None
    model.set_tokenizer(speaking.TOKENIZER)
    with in_process(model) as client:
        assert [model.id for model in client.models.list()] == list(speaking.EXPERTS)
        reply = client.chat.completions.create(model="code", messages=MATH, max_tokens=LENGTH)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
            len(answer),
            "stop",
        )
        assert reply.choices[0].message.content == text(answer)
        with pytest.raises(openai.BadRequestError, match=r"no router.*math, code, qa, chat, base"):
            served(client, MATH)
