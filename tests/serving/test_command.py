"""`mediator serve` starts with its options in force, or refuses them before it loads."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import speaking
import torch
from oracles import load
from servers import (
    BATCHES,
    MATH,
    configured,
    connect,
    expert_text,
    fetch,
    free_port,
    in_subprocess,
    routed,
    served,
    text,
    wait_until,
)

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.serving import server
from mediator_hf.serving.api.listening import DrainingServer
from mediator_hf.serving.engines.quantization import METHODS, quantization_config

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield taken


def test_the_command_serves_behind_a_key_until_it_is_interrupted(monkeypatch, capfd, tmp_path):
    port, started, ended = free_port(), threading.Event(), threading.Event()
    main_loop = DrainingServer.main_loop
    monkeypatch.setattr(DrainingServer, "main_loop", lambda self: started.set() or main_loop(self))
    monkeypatch.setenv("MEDIATOR_API_KEY", "k")
    monkeypatch.chdir(tmp_path)
    Path("keys.yaml").write_text("app: {key: limited, experts: [qa]}")
    expected = expert_text("math", MATH)

    def use():
        wait_until(lambda: started.is_set() or ended.is_set())
        try:
            with connect(port, "k") as client, connect(port, "kk") as other:
                assert served(client, MATH) == expected
                with pytest.raises(openai.AuthenticationError):
                    served(other, MATH)
                paths = ("/health", "/metrics", "/v1/models")
                assert [fetch(client, path)[0] for path in paths] == [200, 401, 401]
                assert fetch(client, "/metrics", Authorization="Bearer k")[0] == 200
                proxied = {"Host": "proxy.example", "Origin": "https://proxy.example"}
                assert fetch(client, "/health", **proxied)[0] == 200
                assert fetch(client, "/health", Host="a")[0] == 403
                with pytest.raises(openai.BadRequestError, match="only 2 at a time"):
                    served(client, MATH, n=3)
            with connect(port, "limited") as client:
                assert routed(client, messages=MATH)["expert"] == "qa"
                Path("keys.yaml").write_text("")
                os.kill(os.getpid(), signal.SIGHUP)
                wait_until(
                    lambda: fetch(client, "/v1/models", Authorization="Bearer limited")[0] == 401
                )
        finally:
            if not ended.is_set():
                signal.raise_signal(signal.SIGINT)

    flags = [f"--port={port}", "--kv-cache-tokens=640", "--allow-host=proxy.example"]
    flags += [
        "--served-name=merged",
        "--keys=keys.yaml",
        "--route-log=log.jsonl",
        "--max-requests=2",
    ]
    # The server has this thread, since only that can take the signal.
    with ThreadPoolExecutor(1) as thread:
        user = thread.submit(use)
        try:
            assert main(["serve", str(speaking.merged()), *flags]) == 0
        finally:
            ended.set()
    user.result()
    lines = [*map(json.loads, Path("log.jsonl").read_text().splitlines())]
    assert [(line["key"], line["routed_to"]) for line in lines] == [(None, "math"), ("app", "qa")]
    printed = capfd.readouterr().err
    assert ("KV cache of 640 tokens" if BATCHES else "not batched") in printed
    assert "Traceback" not in printed


def quantised(method):
    config = quantization_config(method, "cpu", torch.float32)
    return load(speaking.merged(), quantization_config=config, device_map="cpu")


def assert_answers_as(client, model, rounding_shows):
    """Only the centre is quantised, and these experts are stored whole, so `base` must answer."""
    settings = {"max_new_tokens": 64, "min_new_tokens": 64}
    expected = text(speaking.answers(model, speaking.asked(MATH), route="base", **settings)[0])
    assert served(client, MATH, "base", max_tokens=64, **configured(**settings)) == expected
    assert not rounding_shows or expected != expert_text("base", MATH, **settings)
    assert served(client, MATH, "math") == expert_text("math", MATH)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_quantised_server_answers_as_the_quantised_model(method, tmp_path):
    flags = ("--quantization", method, "--device", "cpu")
    with in_subprocess(speaking.merged(), tmp_path / "log", *flags) as client:
        assert_answers_as(client, quantised(method), "4bit" in method)
    assert ("batched continuously" if BATCHES else "not batched") in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_merge_that_was_saved_quantised_is_served(tmp_path):
    (model := quantised("bnb-4bit")).save_pretrained(tmp_path / "merged")
    with in_subprocess(tmp_path / "merged", tmp_path / "log", "--device", "cpu") as client:
        assert_answers_as(client, model, True)
    with pytest.raises(mediator_hf.OptionError, match="saved quantised"):
        mediator_hf.serve(tmp_path / "merged", quantization="bnb-8bit")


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
        ({"max_requests": 0}, "max_requests"),
        ({"served_name": "a\nb"}, "served_name"),
        ({"keys": "keys.yaml"}, "needs a main key"),
        ({"keys": "absent.yaml", "api_key": "k"}, "cannot read the keys in .*absent.yaml"),
        ({"route_log": "routes.log"}, "must end in .jsonl"),
        ({"route_log": "absent/routes.jsonl"}, "cannot write the route log"),
    ],
)
def test_bad_settings_are_refused_before_loading(listener, options, message):
    with pytest.raises(mediator_hf.OptionError, match=message):
        mediator_hf.serve(speaking.merged(), port=listener.getsockname()[1], **options)


def test_what_cannot_be_served_says_why(listener, monkeypatch):
    monkeypatch.setattr(server, "LIBRARIES", ("an_absent_library",))
    with pytest.raises(mediator_hf.OptionError, match=r"pip install .\.\[serve\]"):
        mediator_hf.serve(speaking.merged(), port=listener.getsockname()[1])
