"""`mediator serve`, with the real server and the real openai client."""

import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import speaking

import mediator_hf
from mediator_hf.cli import build_parser
from mediator_hf.serving import server as serving

LENGTH = 12


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as own:
        yield own


@contextmanager
def running(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("mediator"),
        "serve",
        folder.name,
        "--port",
        str(port),
    ]
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder.parent, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while f"running on http://127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as client:
            yield client
        server.send_signal(signal.SIGINT)
        server.wait(60)
        assert not re.search("Traceback|to instantiate a model of type", log.read_text())
    finally:
        server.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with running(speaking.merged(), tmp_path_factory.mktemp("server") / "log") as own:
        yield own


def served(client, messages, model="merged", stream=False, **settings):
    reply = client.chat.completions.create(
        model=model, messages=messages, max_tokens=LENGTH, stream=stream, **settings
    )
    if not stream:
        return whole(reply.choices[0].message.content)
    pieces = [chunk.choices[0].delta.content for chunk in reply if chunk.choices]
    assert len(pieces) > 2
    return whole("".join(filter(None, pieces)))


def own(expert, messages, **settings):
    answer = speaking.own_answer(expert, messages, max_new_tokens=LENGTH, **settings)
    return whole(speaking.TOKENIZER.decode(answer, skip_special_tokens=True))


def whole(text):
    """A stream holds back bytes that never become a character."""
    return text.rstrip("\N{REPLACEMENT CHARACTER}")


def test_concurrent_and_streamed_requests_get_their_own_experts(client):
    cases = [(name, stream) for stream in (False, True) for name in ("math", "code")]

    def ask(case):
        return served(client, speaking.chat(case[0]), stream=case[1])

    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(ask, cases))
    for (name, _), reply in zip(cases, replies, strict=True):
        assert reply == own(name, speaking.chat(name)) != own("base", speaking.chat(name))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_an_experts_name_forces_it_and_is_listed(client):
    assert [model.id for model in client.models.list()] == ["merged", *speaking.MEMBERS]
    messages = speaking.chat("math")
    for name in ("code", "base"):
        assert served(client, messages, name) == own(name, messages)
    prompt = speaking.own_prompt("code", messages)
    reply = client.completions.create(model="code", prompt=prompt, max_tokens=LENGTH)
    assert whole(reply.choices[0].text) == own("code", messages)
    reply = client.responses.create(
        model="code", input=messages, max_output_tokens=LENGTH, stream=False
    )
    assert whole(reply.output_text) == own("code", messages)
    with pytest.raises(openai.BadRequestError, match=r"Unknown model 'poet'.*merged, math, code"):
        served(client, messages, "poet")


def test_an_expert_samples_in_its_own_way_unless_the_request_says_otherwise(client):
    messages = speaking.chat("chat")
    # The model's own value is a choice too, when a request makes it.
    cases = [({}, {}), ({"temperature": 1.0},) * 2, ({"temperature": 0}, {"do_sample": False})]
    expected = [own("chat", messages, **settings) for _, settings in cases]
    assert [served(client, messages, seed=0, **asked) for asked, _ in cases] == expected
    assert len(set(expected)) == len(cases)


@pytest.mark.parametrize("config", ["{", "[1]", {"top_k": 1}], ids=repr)
def test_a_bad_generation_config_is_the_requests_fault(client, config):
    with pytest.raises(openai.BadRequestError, match="holds a JSON object"):
        served(client, speaking.chat("math"), extra_body={"generation_config": config})


def test_a_model_with_no_router_serves_its_experts_by_name(tmp_path):
    source, messages = speaking.merged(routed=False), speaking.chat("math")
    folder, answer = speaking.with_end_tokens(source, tmp_path, "code", messages)
    with running(folder, tmp_path / "log") as client:
        assert [model.id for model in client.models.list()] == list(speaking.MEMBERS)
        reply = client.chat.completions.create(model="code", messages=messages, max_tokens=LENGTH)
        assert reply.usage.completion_tokens == len(answer)
        assert whole(reply.choices[0].message.content) == whole(speaking.TOKENIZER.decode(answer))
        with pytest.raises(openai.BadRequestError, match=r"no router.*math, code, qa, chat, base"):
            served(client, messages, folder.name)


def test_the_default_address_is_loopback():
    assert build_parser().parse_args(["serve", "merged"]).host == "127.0.0.1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"cannot listen on 127.0.0.1, port \d+"),
        ({"dtype": "half-ish"}, "dtype is one of"),
        ({"device": "abacus"}, "abacus cannot be used"),
    ],
)
def test_bad_settings_are_refused_before_loading(listener, options, message):
    with pytest.raises(mediator_hf.OptionError, match=message):
        mediator_hf.serve(speaking.merged(), port=listener.getsockname()[1], **options)


def test_what_cannot_be_served_says_why(listener, monkeypatch):
    port = listener.getsockname()[1]
    monkeypatch.setattr(serving, "is_serve_available", lambda: False)
    with pytest.raises(mediator_hf.OptionError, match=r"pip install .\.\[serve\]"):
        mediator_hf.serve(speaking.merged(), port=port)
