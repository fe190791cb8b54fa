"""A request means the same on vLLM and llama.cpp as it does in OpenAI's API."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import torch
import transformers
from engine_agreement import FLAGS, FLOAT32_FLAGS, ask, routed_command
from oracles import load
from servers import llama_2_tokenizer, penalised
from serving import server

import mediator_hf

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TOKENIZER = llama_2_tokenizer()
TOKENIZER.chat_template = (
    "{% for m in messages if m.role in ('system', 'user') %}{{ m.role }} {{ m.content }}\n"
    "{% endfor %}answer"
)
CONFIG = transformers.LlamaConfig(
    vocab_size=len(TOKENIZER),
    num_hidden_layers=2,
    hidden_size=128,
    intermediate_size=256,
    num_attention_heads=4,
    max_position_embeddings=512,
    initializer_range=0.1,
)
TEXT = "the quick brown fox jumps over the lazy dog"
IDS = TOKENIZER.encode(TEXT)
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
    mediator_hf.merge(base=base, experts=experts, target="vllm", max_rank=6, out=home / "merged")
    return home / "merged"


@pytest.fixture(scope="module")
def model(merged):
    return load(merged)


@pytest.fixture(scope="module", params=FLAGS)
def client(request, merged):
    flags = [*FLOAT32_FLAGS[request.param], "--api-key=key", "--drain-seconds=1"]
    with server(routed_command(request.param, merged, *flags)) as client:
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


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 2},
        {"logprobs": True},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"tools": [{"type": "function", "function": {"name": "add"}}]},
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

    with ThreadPoolExecutor(64) as threads:
        endings = threads.map(read, [450] * 64)
        assert next(endings) == "length"
        client.process.send_signal(signal.SIGTERM)
        endings = {ending.removeprefix("Error code: 503 - ") for ending in endings}
    assert endings - {"length"} == {"The server is shutting down."}
    client.process.wait(60)
