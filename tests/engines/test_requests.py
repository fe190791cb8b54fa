"""A request means the same on vLLM and llama.cpp as it does in OpenAI's API."""

import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import forms
import openai
import pytest
import tiny
import torch
import transformers
from engine_agreement import FLAGS, FLOAT32_FLAGS, ask, routed_command
from oracles import QUICK, load
from servers import (
    connect,
    fetch,
    in_process,
    llama_2_tokenizer,
    penalised,
    reload,
    routed,
    wait_until,
)
from serving import server

import mediator_hf

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TOKENIZER = llama_2_tokenizer()
TOKENIZER.chat_template = (
    "{% for m in messages if m.role in ('system', 'user') %}{{ m.role }} {{ m.content }}\n"
    "{% endfor %}answer"
    "{% if messages[-1].role == 'assistant' %} {{ messages[-1].content }}{% endif %}"
)
CONFIG = transformers.LlamaConfig(
    vocab_size=len(TOKENIZER),
    num_hidden_layers=2,
    hidden_size=128,
    intermediate_size=256,
    num_attention_heads=4,
    max_position_embeddings=1024,
    initializer_range=0.1,
)
TEXT = "the quick brown fox jumps over the lazy dog"
IDS = TOKENIZER.encode(TEXT)
MAIN = {"Authorization": "Bearer key"}
# llama.cpp's adapters are rounded to 16 bits.
NOISE = 0.02
ROOM = {
    "vllm": [
        "--max-model-len=1024",
        "--max-num-batched-tokens=1024",
        "--no-enable-chunked-prefill",
    ],
    "llama.cpp": ["--ctx-size", "1024"],
}
# Answers of letters alone are valid UTF-8, never end, and have tokens that the prompt has too.
LETTERS = dict.fromkeys(range(TOKENIZER.convert_tokens_to_ids("▁"), len(TOKENIZER)), 30)


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    home = tmp_path_factory.mktemp("requests")
    torch.manual_seed(0)
    base, experts = transformers.AutoModelForCausalLM.from_config(CONFIG), {}
    for name in ("math", "code"):
        expert = tiny.fine_tuned(base, name)
        expert.generation_config.update(**{"no_repeat_ngram_size": 2} if name == "code" else {})
        expert.generation_config._from_model_config = False
        experts[name] = tiny.save(expert, home / name, TOKENIZER)
    base = tiny.save(base, home / "base", TOKENIZER)
    options = QUICK | {"prompts": {name: tiny.prompts(name) for name in experts}, "budget": 1}
    mediator_hf.merge(
        base=base, experts=experts, target="llama.cpp", max_rank=6, out=home / "merged", **options
    )
    return home / "merged"


@pytest.fixture(scope="module")
def model(merged):
    return load(merged)


@pytest.fixture(scope="module", params=FLAGS)
def client(request, merged, tmp_path_factory):
    """A client of a link to the merge, whose `home` also has the server's keys and its log."""
    engine, home = request.param, tmp_path_factory.mktemp("served")
    (home / "live").symlink_to(merged)
    (home / "keys.yaml").write_text("app: {key: limited, experts: [base]}")
    flags = [*FLOAT32_FLAGS[engine], "--api-key=key", "--drain-seconds=1", "--served-name=merged"]
    flags += ROOM[engine]
    flags += ["--keys", home / "keys.yaml", "--route-log", home / "routes.jsonl"]
    with server(routed_command(engine, home / "live", *flags)) as client:
        client.engine, client.home = engine, home
        yield client


def complete(client, **fields):
    return ask(client, "math", {"prompt": TEXT}, **{"logit_bias": LETTERS} | fields)[1]


def continuation(tokens):
    return TOKENIZER.decode(IDS + tokens, skip_special_tokens=True).removeprefix(TEXT)


def test_penalties_count_the_written_tokens_only(client, model):
    cases = [(0, 0), (0.4, 0), (0, 1.5), (-0.5, 0), (2, -2)]
    wanted = [continuation(penalised(model, IDS, 40, *c, LETTERS, route="math")) for c in cases]
    assert len(set(wanted)) == len(cases)

    def answer(case):
        return complete(client, max_tokens=40, frequency_penalty=case[0], presence_penalty=case[1])

    with ThreadPoolExecutor(len(cases)) as threads:
        assert list(threads.map(answer, cases)) == wanted


def test_a_penalised_answer_may_have_stray_bytes_and_may_end(client, model):
    tokens = penalised(model, IDS, 12, 1, 0, route="math")
    assert "\N{REPLACEMENT CHARACTER}" in continuation(tokens)
    ends = {"generation_config": json.dumps({"eos_token_id": tokens[-1]})}
    reply, _ = ask(client, "math", {"prompt": TEXT}, frequency_penalty=1, extra_body=ends)
    assert reply.usage.completion_tokens == tokens.index(tokens[-1]) + 1
    assert reply.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_the_first_space_stays_and_the_stop_string_goes(client, stream):
    bias = {TOKENIZER.convert_tokens_to_ids("▁q"): 100}
    assert complete(client, logit_bias=bias, max_tokens=2, stream=stream) == " q q"
    whole = complete(client)
    assert complete(client, stop=whole[9:13], stream=stream) == whole[: whole.index(whole[9:13])]


def test_sampling_is_what_was_asked_for(client, model):
    def first_letters(count, **fields):
        return {complete(client, max_tokens=1, seed=seed, **fields) for seed in range(count)}

    with torch.no_grad():
        scores = model(torch.tensor([IDS]), route="math").logits[0, -1]
    # The letters now have even odds, so that a top_k of 50 would leave 50 of these 53 at most.
    even = {token: 50 - float(scores[token]) for token in LETTERS}
    assert len(first_letters(400, temperature=1, logit_bias=even)) > 50
    assert len(first_letters(12, temperature=openai.omit, top_p=0.95)) > 1
    assert first_letters(4, temperature=openai.omit, top_p=0.001) == first_letters(1)


def test_a_developer_message_is_the_system_prompt(client):
    def answer(role):
        messages = [{"role": role, "content": "be brief"}, {"role": "user", "content": TEXT}]
        reply, text = ask(client, "math", {"messages": messages}, logit_bias=LETTERS)
        return reply.usage.prompt_tokens, text

    assert answer("developer") == answer("system")


def test_schemas_and_forced_calls_are_kept(client):
    forms.assert_forms_are_kept(client, "math", [{"role": "user", "content": TEXT}])


def test_a_schema_gives_the_greedy_answer_that_transformers_gives(client, model):
    options = {"response_format": forms.ORDER, "logprobs": True} | forms.LENGTH
    prompt = {"messages": [{"role": "user", "content": TEXT}]}
    with in_process(model) as local:
        expected, _ = ask(local, "math", prompt, **options)
    with ThreadPoolExecutor(2) as threads:
        free = threads.submit(complete, client, max_tokens=40)
        reply, text = ask(client, "math", prompt, **options)
    assert free.result() == continuation(penalised(model, IDS, 40, 0, 0, LETTERS, route="math"))
    assert text == expected.choices[0].message.content
    found, wanted = ([e.logprob for e in r.choices[0].logprobs.content] for r in (reply, expected))
    if client.engine == "vllm":
        # Its scores are among the tokens that the grammar allows.
        assert all(masked > raw for masked, raw in zip(found, wanted, strict=True))
    else:
        assert found == pytest.approx(wanted, abs=NOISE)


@pytest.mark.parametrize("name", ["math", "merged"])
def test_prompts_and_answers_are_scored_as_in_transformers(client, model, name):
    """Some of the tokens are halves of characters, for which llama.cpp gives no scores."""
    prompts = [TOKENIZER.encode(text) for text in ("12+3 45*6. é fox", "a")]
    options = {"model": name, "prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 6}
    options |= {"temperature": 0, "extra_body": {"experts": ["math", "base"]}}
    with in_process(model) as local:
        expected = local.completions.create(**options).choices
    for choice, wanted in zip(client.completions.create(**options).choices, expected, strict=True):
        assert (choice.text, choice.logprobs.tokens) == (wanted.text, wanted.logprobs.tokens)
        scores = pytest.approx(wanted.logprobs.token_logprobs[1:], abs=NOISE)
        assert choice.logprobs.token_logprobs[1:] == scores
        tops = [pytest.approx(top, abs=NOISE) for top in wanted.logprobs.top_logprobs[1:]]
        assert choice.logprobs.top_logprobs[1:] == tops


def test_further_sampling_fields_and_several_answers(client, model):
    greedy = complete(client)
    for fields in ({"top_k": 1}, {"min_p": 1}):
        assert complete(client, temperature=2, extra_body=fields) == greedy
    options = {"max_new_tokens": 16, "sequence_bias": {(token,): 30.0 for token in LETTERS}}
    tokens = model.generate(torch.tensor([IDS]), route="math", repetition_penalty=1.3, **options)
    expected = continuation(tokens[0, len(IDS) :].tolist())
    assert complete(client, extra_body={"repetition_penalty": 1.3}) == expected != greedy
    reply, _ = ask(client, "math", {"prompt": TEXT}, logit_bias=LETTERS, temperature=1, seed=5, n=3)
    alone = [complete(client, temperature=1, seed=seed) for seed in (5, 6, 7)]
    assert [choice.text for choice in reply.choices] == alone and len(set(alone)) == 3


def test_an_assistants_message_is_continued(client):
    messages = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "a fox"}]
    fields = {"logit_bias": LETTERS, "extra_body": {"continue_final_message": True}}
    ids = TOKENIZER.encode(f"user {TEXT}\nanswer a fox", add_special_tokens=False)
    _, expected = ask(client, "math", {"prompt": ids}, logit_bias=LETTERS)
    assert ask(client, "math", {"messages": messages}, **fields)[1] == expected


def test_a_limited_key_and_the_route_log(client, model):
    prompt = tiny.prompts("math")[0]
    expected = model.route(torch.tensor([TOKENIZER.encode(prompt)]))
    found = routed(client, prompt=prompt)
    assert found["confidence"] == pytest.approx(expected.confidences[0], abs=1e-3)
    with connect(client.base_url.port, "limited") as limited:
        assert (found["expert"], ask(limited, "merged", {"prompt": prompt})[0].expert) == (
            "math",
            "base",
        )
    assert fetch(client, "/metrics", Authorization="Bearer limited")[0] == 403
    assert reload(client, Authorization="Bearer limited")[0] == 403
    assert fetch(client, "/")[0] == fetch(client, "/playground/merge", **MAIN)[0] == 200
    last = json.loads((client.home / "routes.jsonl").read_text().splitlines()[-1])
    assert (last["prompt"], last["routed_to"], last["key"]) == (prompt, "base", "app")


def test_a_reload_replaces_an_expert_under_answers_and_refuses_damage(client, merged, tmp_path):
    """The new math has the old one's name, so an old adapter or an old cache would show."""

    def point(folder):
        (client.home / "live").unlink()
        (client.home / "live").symlink_to(folder)

    def version():
        return routed(client, prompt=TEXT, model="math")["system_fingerprint"]

    new, base = tmp_path / "new", merged.with_name("base")
    source = tiny.save(tiny.fine_tuned(load(base), "qa"), tmp_path / "qa", TOKENIZER)
    mediator_hf.add(merged, expert="math", source=source, replace=True, base=base, out=new)
    before = version()
    answers = [
        continuation(penalised(load(f), IDS, 16, 0, 0, LETTERS, route="math"))
        for f in (merged, new)
    ]
    damaged = shutil.copytree(new, tmp_path / "damaged")
    next(damaged.glob("expert-*")).write_bytes(b"")
    point(damaged)
    assert reload(client, **MAIN)[0] == 409

    point(new)
    seen = set()
    with ThreadPoolExecutor(1) as thread:
        reloading = thread.submit(reload, client, **MAIN)
        while len(seen) < 2 and not (reloading.done() and reloading.result()[0] != 200):
            reply, text = ask(client, "math", {"prompt": TEXT}, logit_bias=LETTERS)
            seen.add((reply.system_fingerprint, text))
            time.sleep(0.5)
    status, reply = reloading.result()
    assert status == 200, reply
    assert seen == {(before, answers[0]), (reply["system_fingerprint"], answers[1])}
    assert answers[0] != answers[1]

    point(merged)
    client.process.send_signal(signal.SIGHUP)
    wait_until(lambda: time.sleep(0.5) or version() == before)
    assert complete(client) == answers[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"modalities": ["audio"]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
        {"tool_choice": "required"},
        {"frequency_penalty": 2.5},
        {"generation_config": json.dumps({"eos_token_id": 10**30})},
        {"generation_config": json.dumps({"suppress_tokens": [*range(len(TOKENIZER))]})},
    ],
)
def test_what_is_not_obeyed_is_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        ask(client, "math", {"messages": [{"role": "user", "content": TEXT}]}, extra_body=fields)


def test_an_experts_setting_that_the_engine_lacks_is_not_dropped(client):
    with pytest.raises(openai.BadRequestError, match="no_repeat_ngram_size of code"):
        ask(client, "code", {"prompt": TEXT})
    off = {"generation_config": '{"no_repeat_ngram_size": 0}'}
    assert ask(client, "code", {"prompt": TEXT}, extra_body=off)[0].expert == "code"


@pytest.mark.parametrize("path", ["/v1/models", "/metrics"])
def test_other_origins_hosts_and_keys_are_refused(client, path):
    def get(**headers):
        return client.get(
            str(client.base_url.join(path)), cast_to=str, options={"headers": headers}
        )

    assert get()
    for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
        with pytest.raises(openai.PermissionDeniedError):
            get(**headers)
    with pytest.raises(openai.AuthenticationError):
        get(Authorization="Bearer wrong")


def test_after_sigterm_answers_finish_or_end_with_an_error(client):
    """This stops the server, and so comes last."""
    options = {"model": "math", "prompt": TEXT, "stream": True, "logit_bias": LETTERS}

    def read(length):
        try:
            *_, last = client.completions.create(**options, max_tokens=length)
        except openai.APIError as error:
            return error.message
        return last.choices[0].finish_reason

    def logged():
        return (client.home / "routes.jsonl").read_text().count("\n")

    with ThreadPoolExecutor(64) as threads:
        before, endings = logged(), threads.map(read, [450] * 64)
        wait_until(lambda: logged() == before + 64)
        assert next(endings) == "length"
        client.process.send_signal(signal.SIGTERM)
        endings = {ending.removeprefix("Error code: 503 - ") for ending in endings}
    assert endings - {"length"} == {"The server is shutting down."}
    client.process.wait(60)
