"""Run the server on a loopback port, talk to it, and work out the answers that it must give."""

import asyncio
import http.client
import json
import os
import re
import signal
import socket
import string
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import pytest
import speaking
import torch
import transformers
from packaging.version import parse
from prometheus_client.parser import text_string_to_metric_families

from mediator_hf.serving.api.access import Access
from mediator_hf.serving.api.app import Application
from mediator_hf.serving.api.listening import DrainingServer
from mediator_hf.serving.engines.transformers.engine import TransformersEngine
from mediator_hf.serving.engines.transformers.loader import TransformersLoader
from mediator_hf.serving.operation import Operation
from mediator_hf.serving.preparation import Preparer
from mediator_hf.serving.version import Version

MATH = speaking.chat("math")
CHAT = "/v1/chat/completions"
LENGTH = 12
PATIENCE = 120
BATCHES = parse(transformers.__version__) >= parse("5.27")
needs_batching = pytest.mark.skipif(not BATCHES, reason="this transformers is served unbatched")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def connect(port, key="unused"):
    address = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=address, api_key=key, max_retries=0, timeout=PATIENCE)


def connection(client):
    return http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=PATIENCE)


def fetch(client, path, body=None, **headers):
    """Send a request that the openai client would not, and return the status and the text."""
    with closing(connection(client)) as link:
        link.request("GET" if body is None else "POST", path, body, headers)
        reply = link.getresponse()
        return reply.status, reply.read().decode()


def metric(client, name, **labels):
    """Return the sum of one of our metrics, over its series that have these labels."""
    families = text_string_to_metric_families(fetch(client, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return sum(
        sample.value
        for sample in samples
        if sample.name == f"mediator_{name}" and labels.items() <= sample.labels.items()
    )


def routed(client, **body):
    """Return the reply of /v1/route."""
    return client.post("/route", body=body, cast_to=object)


def reload(client, body="", **headers):
    """Return the status and the JSON of the reply of /reload."""
    status, reply = fetch(client, "/reload", body, **headers)
    return status, json.loads(reply)


def configured(**settings):
    """Return the client's keywords that send these settings as a `generation_config`."""
    return {"extra_body": {"generation_config": json.dumps(settings)}}


def chat_body(**fields):
    return json.dumps({"messages": MATH, "max_tokens": 2} | fields)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def in_process(model, engine=None, drain_seconds=0, access=None, **options):
    """Serve a loaded `model` in a thread. The `options` are those of an Operation."""
    tokenizer = model.reader.tokenizer
    engine = engine or TransformersEngine(model, tokenizer)
    version = Version(model.source_folder, Preparer("merged", model, tokenizer), engine)
    return listening(Application(version, Operation(access or Access(), **options)), drain_seconds)


def reloadable(model, access=None, **options):
    """Serve a folder or a Hub id in a thread. The `options` are those of its loader."""
    loader = TransformersLoader(model, "merged", **options)
    return listening(Application(loader.first(), Operation(access or Access()), loader))


@contextmanager
def listening(app, drain_seconds=0):
    """Run `app` in a thread. Yield a client whose `app` and `server` are what it talks to."""
    server = DrainingServer(app, drain_seconds, port=0, log_config=None)
    thread = threading.Thread(target=server.run, daemon=True)
    with closing(app):
        thread.start()
        wait_until(lambda: server.started)
        try:
            with connect(server.servers[0].sockets[0].getsockname()[1]) as client:
                client.app, client.server = app, server
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextmanager
def in_subprocess(folder, log, *flags, key="unused", **environment):
    """Run `mediator serve` with its output in `log`, yield a client, and then stop it by Ctrl-C."""
    port = free_port()
    command = [Path(sys.executable).with_name("mediator"), "serve", folder.name, *flags]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--port", str(port)],
            cwd=folder.parent,
            stdout=output,
            stderr=output,
            env=os.environ | environment,
        )
    try:
        wait_until(lambda: server.poll() is not None or "running on http" in log.read_text())
        assert server.poll() is None, log.read_text()
        with connect(port, key) as client:
            yield client
        server.send_signal(signal.SIGINT)
        server.wait(PATIENCE)
        assert not re.search("Traceback|to instantiate a model of type", log.read_text())
    finally:
        server.kill()


def served(client, messages, model="merged", stream=False, **settings):
    reply = client.chat.completions.create(
        model=model, messages=messages, stream=stream, **{"max_tokens": LENGTH} | settings
    )
    if not stream:
        return reply.choices[0].message.content
    pieces = [chunk.choices[0].delta.content for chunk in reply if chunk.choices]
    assert len(pieces) > 2
    return "".join(filter(None, pieces))


def text(tokens):
    return speaking.TOKENIZER.decode(tokens, skip_special_tokens=True)


def expert_text(expert, messages, **settings):
    """Return what the stock fine-tune writes, in its prompt form and with the seed 0."""
    return text(speaking.expert_answer(expert, messages, **{"max_new_tokens": LENGTH} | settings))


class Scripted:
    """An engine that writes what it is told to: tokens, events to wait for, and failures."""

    def __init__(self):
        self.script, self.asked = [], []

    def say(self, words, end=True):
        self.script = speaking.TOKENIZER.encode(words)
        if end:
            self.script.append(speaking.TOKENIZER.eos_token_id)

    async def generate(self, generation):
        self.asked.append(generation)
        for step in self.script:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, threading.Event):
                await asyncio.to_thread(step.wait, PATIENCE)
            else:
                yield step

    def close(self):
        pass


def llama_2_tokenizer():
    """Return a tokenizer that has a mark for a space, and drops the one that starts a text."""
    letters = string.ascii_lowercase
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    pieces += [f"▁{letter}" for letter in letters]
    return transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("▁", letter) for letter in letters],
    )


@torch.no_grad()
def penalised(model, prompt, length, frequency, presence, bias=None, **options):
    """Return the greedy tokens under the formula in OpenAI's documentation, one pass for each."""
    written = []
    while len(written) < length:
        scores = model(torch.tensor([prompt + written]), **options).logits[0, -1]
        for token, more in (bias or {}).items():
            scores[token] += more
        for token in set(written):
            scores[token] -= frequency * written.count(token) + presence
        written.append(int(scores.argmax()))
    return written
