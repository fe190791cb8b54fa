"""Bad, oversized and abandoned requests get a clear status, and leave nothing behind."""

import ctypes
import gc
import json
import platform
import random
import re
import socket
from contextlib import ExitStack, closing

import openai
import pytest
from openai.types import ErrorObject
from servers import (
    CHAT,
    LENGTH,
    MATH,
    chat_body,
    configured,
    connection,
    fetch,
    metric,
    served,
    wait_until,
)

from mediator_hf.serving.api import endpoint

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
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
    *((chat_body(generation_config=bad), "holds a JSON object") for bad in ("{", "[1]", {"a": 1})),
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


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "poet"}, (404, "model", "model_not_found")),
        ({"temperature": -1}, (400, "temperature", "invalid_value")),
        ({"modalities": ["audio"]}, (400, "modalities", "invalid_value")),
        ({"messages": [{"content": "a"}]}, (400, "messages.0.role", "missing_required_parameter")),
        ({"messages": MATH * 99}, (400, "messages", "context_length_exceeded")),
        ({"rout": "math"}, (422, "rout", "unknown_parameter")),
    ],
)
def test_an_error_has_openais_shape(client, fields, expected):
    status, reply = fetch(client, CHAT, chat_body(**fields))
    error = ErrorObject.model_validate(json.loads(reply)["error"])
    assert (status, error.param, error.code) == expected


def test_every_answer_of_a_request_counts_against_the_limit(client, monkeypatch):
    state = client.app.admission
    monkeypatch.setattr(state, "max_requests", 4)
    wait_until(lambda: not state.requests)
    with pytest.raises(openai.BadRequestError, match="asks for 6 answers"):
        client.completions.create(model="qa", prompt=["a", "b"], n=3)
    with closing(connection(client)) as stalled:
        stalled.request("POST", CHAT, "{", {"Content-Length": 9})
        wait_until(lambda: state.requests == 1)
        with pytest.raises(openai.RateLimitError) as caught:
            served(client, MATH, n=4)
        wait_until(lambda: state.requests == 1)
        assert fetch(client, CHAT, chat_body(n=3))[0] == 200
    assert (
        caught.value.code == "rate_limit_exceeded" and caught.value.response.headers["retry-after"]
    )
    wait_until(lambda: not state.requests)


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
    monkeypatch.setattr(endpoint, "UPLOAD_SECONDS", 0.01)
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
        monkeypatch.setattr(state, "max_requests", 68)
        assert fetch(client, CHAT, chat_body())[0] == 429
        refused = links.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n\r\n"
        refused.sendall(head.encode() + b" " * 9999)
        assert b" 429 " in refused.recv(99)
        cycles = [link.cycle for link in [*client.server.server_state.connections] if link.cycle]
        assert max(len(cycle.body) for cycle in cycles) <= 1
    wait_until(lambda: (state.requests, state.free_bytes) == (0, free))
    assert fetch(client, CHAT, large)[0] == 200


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
    assert not client.app.version.engine.live
