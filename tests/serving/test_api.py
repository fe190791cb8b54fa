"""`mediator serve` as the real openai client sees it, with stock models as the oracles."""

import ctypes
import gc
import http.client
import json
import platform
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
import speaking
import torch
from oracles import blend, load
from prometheus_client.parser import text_string_to_metric_families
from servers import (
    BATCHES,
    LENGTH,
    PATIENCE,
    connect,
    in_process,
    in_subprocess,
    own,
    penalised,
    served,
    text,
    wait_until,
)

import mediator_hf
from mediator_hf.cli import build_parser
from mediator_hf.serving import server
from mediator_hf.serving.api import admission, app
from mediator_hf.serving.api.access import Access
from mediator_hf.serving.engines.quantization import METHODS, quantization_config
from mediator_hf.serving.preparation import Preparer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MATH = speaking.chat("math")
CHAT = "/v1/chat/completions"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as own:
        yield own


@pytest.fixture(scope="module")
def model():
    return load(speaking.merged())


@pytest.fixture(scope="module")
def client(model):
    with in_process(model) as own:
        yield own


def connection(client):
    return http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=PATIENCE)


def fetch(client, path, body=None, **headers):
    link = connection(client)
    try:
        link.request("GET" if body is None else "POST", path, body, headers)
        reply = link.getresponse()
        return reply.status, reply.read().decode()
    finally:
        link.close()


def metric(client, name, **labels):
    families = text_string_to_metric_families(fetch(client, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"mediator_{name}" and labels.items() <= sample.labels.items()
    )


def configured(**settings):
    return {"extra_body": {"generation_config": json.dumps(settings)}}


def test_the_command_serves_behind_a_key(tmp_path):
    log, flags = tmp_path / "log", ("--kv-cache-tokens", "640", "--allow-host", "proxy.example")
    with in_subprocess(speaking.merged(), log, *flags, key="k", MEDIATOR_API_KEY="k") as client:
        assert served(client, MATH) == own("math", MATH)
        with (
            connect(client.base_url.port, "kk") as other,
            pytest.raises(openai.AuthenticationError),
        ):
            served(other, MATH)
        paths = ("/health", "/metrics", "/v1/models")
        assert [fetch(client, path)[0] for path in paths] == [200, 401, 401]
        assert fetch(client, "/metrics", Authorization="Bearer k")[0] == 200
        proxied = {"Host": "proxy.example", "Origin": "https://proxy.example"}
        assert [fetch(client, "/health", **h)[0] for h in (proxied, {"Host": "a"})] == [200, 403]
    assert ("KV cache of 640 tokens" if BATCHES else "not batched") in log.read_text()


def test_concurrent_and_streamed_requests_get_their_own_experts(client):
    cases = [(name, stream) for stream in (False, True) for name in speaking.SYSTEMS]

    def ask(case):
        return served(client, speaking.chat(case[0]), stream=case[1], seed=0)

    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(ask, cases))
    for (name, _), reply in zip(cases, replies, strict=True):
        assert reply == own(name, speaking.chat(name)) != own("base", speaking.chat(name))


def test_an_experts_name_forces_it_and_is_listed(client):
    assert [model.id for model in client.models.list()] == ["merged", *speaking.MEMBERS]
    assert client.models.retrieve("qa").id == "qa"
    for name in ("code", "base"):
        assert served(client, MATH, name) == own(name, MATH)
    prompt = speaking.own_prompt("code", MATH)
    reply = client.completions.create(model="code", prompt=prompt, max_tokens=LENGTH)
    assert reply.choices[0].text == own("code", MATH)
    reply = client.responses.create(model="code", input=MATH, max_output_tokens=LENGTH)
    assert reply.output_text == own("code", MATH)
    with pytest.raises(openai.BadRequestError, match=r"Unknown model 'poet'.*merged, math, code"):
        served(client, MATH, "poet")


@pytest.mark.parametrize("stream", [False, True])
def test_every_reply_names_its_experts(client, stream):
    prompt, options = speaking.own_prompt("math", MATH), {"model": "merged", "stream": stream}
    replies = [
        client.chat.completions.create(messages=MATH, max_tokens=3, **options),
        client.completions.create(prompt=prompt, max_tokens=3, **options),
        client.responses.create(input=MATH, max_output_tokens=3, **options),
    ]
    if stream:
        *chunks, events = map(list, replies)
        responses = [event.response for event in events if hasattr(event, "response")]
        replies = [*chunks[0], *chunks[1], *responses]
        assert responses[-1].output_text == own("math", MATH, max_new_tokens=3)
    for reply in replies:
        assert (reply.model, reply.expert, reply.route) == ("merged", "math", {"math": 1.0})


def test_a_route_blends(client):
    stock = blend(
        {name: speaking.stock(name) for name in speaking.MEMBERS}, {"math": 0.75, "qa": 0.25}
    )
    prompt = speaking.encoded(speaking.own_prompt("math", MATH))
    expected = text(speaking.answers(stock, prompt, max_new_tokens=LENGTH)[0])
    route = {"qa": 1, "math": 3}
    reply = client.chat.completions.create(
        model="merged", messages=MATH, max_tokens=LENGTH, extra_body={"route": route}
    )
    assert reply.choices[0].message.content == expected != own("math", MATH)
    assert list(reply.route.items()) == [("math", 0.75), ("qa", 0.25)]
    assert served(client, MATH, **configured(route=route)) == expected


def test_an_expert_samples_in_its_own_way_unless_the_request_says_otherwise(client):
    messages = speaking.chat("chat")
    # The model's own value is a choice too, when a request makes it.
    cases = [({}, {}), ({"temperature": 1.0},) * 2, ({"temperature": 0}, {"do_sample": False})]
    expected = [own("chat", messages, **settings) for _, settings in cases]
    assert [served(client, messages, seed=0, **asked) for asked, _ in cases] == expected
    assert len(set(expected)) == len(cases)


def first_token():
    return speaking.own_answer("math", MATH)[0]


SAMPLING = {"do_sample": True, "top_k": 0}
HOT = SAMPLING | {"temperature": 2.0}
SETTINGS = {
    "temperature": lambda: ({"temperature": 0.9}, SAMPLING | {"temperature": 0.9}),
    "top_p": lambda: ({"top_p": 0.9}, SAMPLING | {"top_p": 0.9}),
    "min_p": lambda: (configured(min_p=0.05), SAMPLING | {"min_p": 0.05}),
    "top_k": lambda: (configured(top_k=9), SAMPLING | {"top_k": 9}),
    "a field over the config": lambda: ({"temperature": 2} | configured(do_sample=False), HOT),
    "repetition": lambda: (None, {"repetition_penalty": 0.3}),
    "bias": lambda: ({"logit_bias": {"70": 3}}, {"sequence_bias": [[[70], 3.0]]}),
    "two biases": lambda: (
        {"logit_bias": {"70": 2}} | configured(sequence_bias=[[[70], 2]]),
        {"sequence_bias": [[[70], 4.0]]},
    ),
    "suppress": lambda: (None, {"suppress_tokens": [first_token()]}),
    "bad words": lambda: (None, {"bad_words_ids": [speaking.own_answer("math", MATH)[:2]]}),
    "end": lambda: (None, {"eos_token_id": first_token()}),
    "beams": lambda: (None, {"num_beams": 3}),
    "sampled beams": lambda: (None, SAMPLING | {"num_beams": 2}),
    "typical": lambda: (configured(typical_p=0.6), SAMPLING | {"typical_p": 0.6}),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_mean_what_they_mean_to_generate(client, name):
    fields, settings = SETTINGS[name]()
    expected = own("math", MATH, **settings)
    assert expected != own("math", MATH)
    assert served(client, MATH, seed=0, **fields or configured(**settings)) == expected


@pytest.mark.parametrize("settings", [{}, {"max_time": 600}], ids=["batched", "alone"])
def test_penalties_are_additive_and_count_written_tokens_only(client, settings):
    prompt = speaking.own_prompt("math", MATH)
    ids, cases = speaking.TOKENIZER.encode(prompt), [(0, 0), (0.3, 0), (0, -0.6), (-1, 2)]
    expected = [text(penalised(speaking.stock("math"), ids, 20, *c, {0: -99})) for c in cases]
    assert len(set(expected)) == len(cases)
    for (frequency, presence), answer in zip(cases, expected, strict=True):
        fields = {"frequency_penalty": frequency, "presence_penalty": presence, "max_tokens": 20}
        assert (
            served(client, MATH, logit_bias={0: -99}, **fields, **configured(**settings)) == answer
        )


def test_max_length_counts_the_prompt(client):
    fields = {"model": "base", "prompt": "12", **configured(max_length=7, min_new_tokens=5)}
    assert client.completions.create(**fields).usage.total_tokens == 7


def test_a_minimum_length_outlasts_the_end_token(client):
    settings = {"eos_token_id": first_token(), "min_new_tokens": 4}
    assert served(client, MATH, **configured(**settings)) == own("math", MATH, **settings)


def test_a_whole_generation_config_is_understood(client, model):
    config = type(model.generation_config)(repetition_penalty=0.3, use_cache=True, num_beams=1)
    whole = {"generation_config": config.to_json_string(use_diff=False)}
    assert served(client, MATH, extra_body=whole) == own("math", MATH, repetition_penalty=0.3)


def test_sampling_without_a_seed_varies(client):
    assert served(client, MATH, temperature=2) != served(client, MATH, temperature=2)


def test_the_context_bounds_the_answer(client):
    prompt, options = "a" + "\n" * 500, {"model": "math", "logit_bias": {"0": -100}}
    for limit in ({}, {"max_tokens": 10**30}):
        reply = client.completions.create(prompt=prompt, **options, **limit)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")
    with pytest.raises(openai.BadRequestError, match=r"512 tokens.*context holds 512"):
        client.completions.create(prompt=prompt + "\n" * 11, **options)


def chat_body(**fields):
    return json.dumps({"messages": MATH, "max_tokens": 2} | fields)


BAD_BODIES = [
    ("{", "JSON object"),
    ("[1]", "JSON object"),
    ("[" * 5000, "JSON object"),
    (b"\xff", "JSON object"),
    ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "JSON object"),
    ("{}", "messages: Field required"),
    (chat_body(messages=[]), "messages: .* at least 1"),
    (chat_body(messages=[{"role": "user", "content": [3]}]), "messages.0.content"),
    (chat_body(max_tokens=0), "max_tokens"),
    (chat_body(temperature=float("nan")), "temperature"),
    (chat_body(seed=2**64), "seed"),
    (chat_body(stop=["a"] * 65), "stop: .* at most 64"),
    (chat_body(logit_bias={"320": 1}), "token 320 is not among"),
    (chat_body(route="poet"), "Unknown expert 'poet'"),
    (chat_body(route={"math": -1}), "weight of 'math'"),
    (chat_body(chat_template_kwargs={"chat_template": "x"}), "cannot set chat_template"),
    *((chat_body(generation_config=own), "holds a JSON object") for own in ("{", "[1]", {"a": 1})),
    (chat_body(generation_config='{"num_beams": 17}'), "generation_config.num_beams"),
    (chat_body(generation_config='{"custom_generate": "."}'), "custom_generate: .* cannot set"),
    (chat_body(model="code", route="math"), "route: `model` names the expert code"),
    (chat_body(presence_penalty=-2.1), "presence_penalty"),
    (chat_body(frequency_penalty=2.1), "frequency_penalty"),
    *(
        (chat_body(generation_config=json.dumps(settings), max_tokens=None), message)
        for settings, message in [
            ({"num_return_sequences": 2, "num_beams": 2}, "num_return_sequences"),
            ({"output_scores": True}, "output_scores"),
            ({"eos_token_id": [*range(320)], "num_beams": 2}, "eos_token_id"),
            ({"max_length": 3}, "max_length"),
            ({"eos_token_id": -(2**70)}, "eos_token_id"),
            ({"exponential_decay_length_penalty": [0, 1e3], "min_new_tokens": 200}, "config"),
            *(
                ({"suppress_tokens": [*range(320)]} | more, "no token")
                for more in ({}, {"top_p": 0.5}, {"eta_cutoff": 0.1}, {"num_beams": 2})
            ),
        ]
    ),
]


@pytest.mark.parametrize(("body", "message"), BAD_BODIES, ids=range(len(BAD_BODIES)))
def test_a_bad_body_is_the_requests_fault(client, body, message):
    status, reply = fetch(client, CHAT, body)
    reply = json.loads(reply)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert reply["detail"] == reply["error"]["message"]
    assert re.search(message, reply["detail"])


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


def test_a_misspelt_field_is_refused_and_an_idle_one_is_not(client):
    status, reply = fetch(client, CHAT, chat_body(rout="math"))
    assert status == 422 and "rout" in reply
    assert fetch(client, CHAT, chat_body(user="me", presence_penalty=0, n=1))[0] == 200


@pytest.mark.parametrize("declared", [True, False])
def test_an_oversized_body_is_refused_before_it_ends(client, declared):
    link, size = connection(client), 2**20 + 1
    link.putrequest("POST", CHAT)
    link.putheader(*("Content-Length", size) if declared else ("Transfer-Encoding", "chunked"))
    link.endheaders(None if declared else b"%x\r\n%s\r\n" % (size, b" " * size))
    assert link.getresponse().status == 413
    link.close()


def test_a_stalled_upload_is_turned_away(client, monkeypatch):
    monkeypatch.setattr(app, "UPLOAD_SECONDS", 0.01)
    assert fetch(client, CHAT, "{", **{"Content-Length": "2"})[0] == 408


def test_unfinished_uploads_count_against_the_limits(client, monkeypatch):
    state, large = client.app.admission, chat_body().ljust(2**20)
    free = state.free_bytes
    with ExitStack() as links:

        def stall(size):
            before, link = state.requests, links.enter_context(closing(connection(client)))
            link.request("POST", CHAT, "{", {"Content-Length": size})
            wait_until(lambda: state.requests > before)

        wait_until(lambda: not state.requests)
        for _ in range(68):
            stall(2**20)
        assert [fetch(client, CHAT, body)[0] for body in (large, chat_body())] == [429, 200]
        monkeypatch.setattr(admission, "MAX_REQUESTS", 68)
        assert fetch(client, CHAT, chat_body())[0] == 429
        refused = links.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n"
        refused.sendall(head.encode() + b" " * 9999)
        assert b" 429 " in refused.recv(99)
        cycles = [link.cycle for link in [*client.server.server_state.connections] if link.cycle]
        assert max(len(cycle.body) for cycle in cycles) <= 1
    wait_until(lambda: (state.requests, state.free_bytes) == (0, free))
    assert fetch(client, CHAT, large)[0] == 200


@pytest.mark.parametrize("path", [CHAT, "/metrics"])
def test_other_sites_cannot_use_a_server_on_loopback(client, path):
    port, body = client.base_url.port, chat_body() if path == CHAT else None
    for host in (f"localhost:{port}", f"[::1]:{port}", "LOCALHOST"):
        assert fetch(client, path, body, Host=host, Origin=f"http://{host}")[0] == 200
    for host in ("site.example", f"127.0.0.1.site.example:{port}", "localhost.example", "[", ""):
        assert fetch(client, path, body, Host=host, Origin=f"http://{host}")[0] == 403
    for origin in ("https://site.example", "null", "http://127.0.0.1:1", ""):
        assert fetch(client, path, body, Origin=origin)[0] == 403


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc what is allocated")
def test_new_words_leave_nothing_in_memory(client):
    class Usage(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    def allocated():
        (usage := ctypes.CDLL(None).mallinfo2).restype = Usage
        gc.collect()
        counts = usage().counts
        return counts[4] + counts[7]

    def send(seed):
        rng = random.Random(seed)
        words = " ".join("".join(rng.choices("bcdfg", k=24)) for _ in range(5000))
        assert "context holds" in fetch(client, "/v1/completions", json.dumps({"prompt": words}))[1]

    served(client, MATH)
    before = allocated()
    send(0), send(1)
    # A thread may still hold the last prompt, which takes about 1 MB.
    assert allocated() - before < 3 * 2**20


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}], ids=["batched", "alone"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_answer(client, model, stream, settings):
    link, passes = connection(client), []

    def cancelled():
        return metric(client, "requests_total", expert="qa", finish_reason="cancelled")

    def leave(*_):
        passes.append(1)
        if len(passes) == 2:
            link.close()
            wait_until(lambda: cancelled() == before + 1)

    before, body = cancelled(), chat_body(model="qa", max_tokens=200, stream=stream)
    body = json.loads(body) | configured(min_new_tokens=200, **settings)["extra_body"]
    with model.backbone.register_forward_hook(leave):
        link.request("POST", CHAT, json.dumps(body))
        wait_until(lambda: cancelled() == before + 1)
        # An answer that went on would take its own passes while this one is written.
        served(client, MATH, "math")
        assert len(passes) == 2 + LENGTH
    assert not client.app.engine.live


def test_metrics_count_by_expert(client):
    names = ("requests_total", "prompt_tokens_total", "generation_tokens_total")
    names += ("route_weight_total", "time_to_first_token_seconds_count", "requests_in_progress")

    def counts():
        return torch.tensor([[metric(client, n, expert=e) for n in names] for e in ("code", "qa")])

    before, errors = counts(), metric(client, "errors_total", status="400")
    served(client, MATH, max_tokens=3, extra_body={"route": {"code": 3, "qa": 1}})
    read = len(speaking.TOKENIZER.encode(speaking.own_prompt("code", MATH)))
    assert (counts() - before).tolist() == [[1, read, 3, 0.75, 1, 0], [0, 0, 0, 0.25, 0, 0]]
    fetch(client, CHAT, "{")
    assert metric(client, "errors_total", status="400") == errors + 1


def test_a_model_with_no_router_serves_its_experts_by_name(tmp_path):
    source = speaking.merged(routed=False)
    folder, answer = speaking.with_end_tokens(source, tmp_path, "code", MATH)
    model = load(folder)
    # A merge with neither a router nor prompt forms loads no tokenizer.
    model.reader = None
    assert Preparer("merged", model, speaking.TOKENIZER).router is None
    model.set_tokenizer(speaking.TOKENIZER)
    with in_process(model) as client:
        assert [model.id for model in client.models.list()] == list(speaking.MEMBERS)
        reply = client.chat.completions.create(model="code", messages=MATH, max_tokens=LENGTH)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
            len(answer),
            "stop",
        )
        assert reply.choices[0].message.content == text(answer)
        with pytest.raises(openai.BadRequestError, match=r"no router.*math, code, qa, chat, base"):
            served(client, MATH)


def quantised(method):
    config = quantization_config(method, "cpu", torch.float32)
    return load(speaking.merged(), quantization_config=config, device_map="cpu")


def assert_answers_as(client, model, rounding_shows):
    """Only the centre is quantised, and these experts are stored whole, so `base` must answer."""
    settings = {"max_new_tokens": 64, "min_new_tokens": 64}
    expected = text(speaking.answers(model, speaking.asked(MATH), route="base", **settings)[0])
    assert served(client, MATH, "base", max_tokens=64, **configured(**settings)) == expected
    assert not rounding_shows or expected != own("base", MATH, **settings)
    assert served(client, MATH, "math") == own("math", MATH)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_server_answers_as_the_quantised_model(method, tmp_path):
    flags = ("--quantization", method, "--device", "cpu")
    with in_subprocess(speaking.merged(), tmp_path / "log", *flags) as client:
        assert_answers_as(client, quantised(method), "4bit" in method)
    assert ("not batched" not in (tmp_path / "log").read_text()) == BATCHES


@pytest.mark.slow
def test_a_merge_that_was_saved_quantised_is_served(tmp_path):
    (model := quantised("bnb-4bit")).save_pretrained(tmp_path / "merged")
    with in_subprocess(tmp_path / "merged", tmp_path / "log", "--device", "cpu") as client:
        assert_answers_as(client, model, True)
    with pytest.raises(mediator_hf.OptionError, match="saved quantised"):
        mediator_hf.serve(tmp_path / "merged", quantization="bnb-8bit")


@pytest.mark.parametrize(("keys", "statuses"), [(["k"], [401, 401]), ([], [None, 403])])
def test_another_address_has_a_key_or_is_open_to_all_but_web_pages(keys, statuses):
    access = Access.for_address("0.0.0.0", keys, not keys, [])
    host, origin = (b"host", b"server.example"), (b"origin", b"https://site.example")
    refusals = [access.refusal({"path": CHAT, "headers": h}) for h in ([host], [host, origin])]
    assert [refusal and refusal[0] for refusal in refusals] == statuses


def test_the_default_address_is_loopback():
    assert build_parser().parse_args(["serve", "merged"]).host == "127.0.0.1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"cannot listen on 127.0.0.1, port \d+"),
        ({"dtype": "half-ish"}, "dtype is one of"),
        ({"device": "abacus"}, "abacus cannot be used"),
        ({"quantization": "3bit"}, "quantization is one of bnb-8bit"),
        ({"kv_cache_tokens": -1}, "kv_cache_tokens is 0, or"),
        ({"api_key": ""}, "API key is empty"),
        *(({"host": host}, "other machines can reach") for host in ("0.0.0.0", "::", "")),
        ({"host": "0.0.0.0", "engine": "vllm"}, "--no-api-key"),
        ({"api_key": "k", "no_api_key": True}, "drop one"),
        ({"allowed_hosts": "proxy.example"}, "list of host names"),
        ({"drain_seconds": -1}, "drain_seconds"),
    ],
)
def test_bad_settings_are_refused_before_loading(listener, options, message):
    with pytest.raises(mediator_hf.OptionError, match=message):
        mediator_hf.serve(speaking.merged(), port=listener.getsockname()[1], **options)


def test_what_cannot_be_served_says_why(listener, monkeypatch):
    monkeypatch.setattr(server, "LIBRARIES", ("an_absent_library",))
    with pytest.raises(mediator_hf.OptionError, match=r"pip install .\.\[serve\]"):
        mediator_hf.serve(speaking.merged(), port=listener.getsockname()[1])
