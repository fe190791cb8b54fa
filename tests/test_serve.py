"""`mediator serve`, with the real server and the real openai client."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import published
import pytest
import tiny
from transformers import AutoModelForCausalLM

import mediator_hf
from mediator_hf.cli import build_parser
from mediator_hf.serving import server as serving

LENGTH = 12


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as own:
        yield own


@pytest.fixture
def client(listener, tmp_path):
    folder, port, log = published.merged(), listener.getsockname()[1], tmp_path / "log"
    listener.close()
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
        assert "Traceback" not in log.read_text()
    finally:
        server.kill()


def test_concurrent_and_streamed_requests_get_their_own_experts(client):
    tokenizer = tiny.tokenizer()
    cases = [(name, stream) for stream in (False, True) for name in ("math", "code")]

    def messages(name):
        return [{"role": "user", "content": tiny.prompts(name)[0]}]

    def served(name, stream):
        reply = client.chat.completions.create(
            model=published.merged().name, messages=messages(name), max_tokens=LENGTH, stream=stream
        )
        if not stream:
            return reply.choices[0].message.content
        pieces = [chunk.choices[0].delta.content for chunk in reply if chunk.choices]
        assert len(pieces) > 2
        return "".join(filter(None, pieces))

    def own(expert, name):
        inputs = tokenizer.apply_chat_template(
            messages(name), add_generation_prompt=True, return_tensors="pt"
        )
        model = AutoModelForCausalLM.from_pretrained(published.pool().experts[expert])
        output = model.generate(**inputs, max_new_tokens=LENGTH)
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def whole(text):
        """A stream holds back bytes that never become a character."""
        return text.rstrip("\N{REPLACEMENT CHARACTER}")

    with ThreadPoolExecutor(len(cases)) as threads:
        replies = list(threads.map(served, *zip(*cases, strict=True)))
    for (name, _), reply in zip(cases, replies, strict=True):
        other = "code" if name == "math" else "math"
        assert whole(reply) == whole(own(name, name)) != whole(own(other, name))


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
        mediator_hf.serve(published.merged(), port=listener.getsockname()[1], **options)


def test_what_cannot_be_served_says_why(listener, monkeypatch):
    port = listener.getsockname()[1]
    with pytest.raises(mediator_hf.RouteError, match="has no router"):
        mediator_hf.serve(published.merged(routed=False), port=port)
    monkeypatch.setattr(serving, "is_serve_available", lambda: False)
    with pytest.raises(mediator_hf.OptionError, match=r"pip install .\.\[serve\]"):
        mediator_hf.serve(published.merged(), port=port)
