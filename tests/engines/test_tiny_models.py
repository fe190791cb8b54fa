"""Tiny models of several families on each engine, and the ways in which vLLM is started."""

import functools
import json
import shutil
import signal
import sys
import time

import forms
import psutil
import pytest
import tiny
import torch
import transformers
from engine_agreement import FLAGS, FLOAT32_FLAGS, ask, encoded, greedy, routed_command
from oracles import load
from servers import fetch, reload, wait_until
from serving import server

import mediator_hf

# With random weights, this vocabulary also gives answers that are not valid UTF-8.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
# vLLM takes only heads of 32 channels or more.
SIZES = {"vocab_size": 49152, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
DECODER = SIZES | {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
CONFIGS = {
    "llama": transformers.LlamaConfig(**DECODER, tie_word_embeddings=False),
    "mistral": transformers.MistralConfig(**DECODER, tie_word_embeddings=True),
    "qwen2": transformers.Qwen2Config(**DECODER, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**DECODER, head_dim=32, tie_word_embeddings=True),
    "granite": transformers.GraniteConfig(
        **DECODER, tie_word_embeddings=True, embedding_multiplier=3.0, logits_scaling=2.0
    ),
    "gpt2": transformers.GPT2Config(
        **SIZES, n_layer=2, n_embd=128, n_head=4, n_positions=512, n_ctx=512
    ),
}
PROMPT = {"prompt": "The quick brown fox jumps over the lazy dog, and then"}
ROUTES = ["math", "code", "base", {"math": 0.67, "code": 0.33}]


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    @functools.cache
    def folder(family, engine):
        home, tokenizer = (
            tmp_path_factory.mktemp(family),
            transformers.AutoTokenizer.from_pretrained(TOKENIZER),
        )
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_config(CONFIGS[family])
        experts = {
            name: tiny.save(tiny.fine_tuned(base, name), home / name, tokenizer)
            for name in ("math", "code")
        }
        base, out = tiny.save(base, home / "base", tokenizer), home / "merged"
        options = {"target": engine, "max_rank": 6} if engine == "llama.cpp" else {}
        mediator_hf.merge(base=base, experts=experts, out=out, **options)
        return out

    return folder


def assert_answers_as_transformers(client, name, folder):
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    wanted = [greedy(model, tokenizer, encoded(tokenizer, PROMPT), route=route) for route in ROUTES]
    assert len(set(wanted)) == len(ROUTES)
    assert [ask(client, name, PROMPT, extra_body={"route": route})[1] for route in ROUTES] == wanted


@torch.no_grad()
def assert_scores_as_transformers(client, folder):
    ids = encoded(transformers.AutoTokenizer.from_pretrained(TOKENIZER), PROMPT)
    rows = load(folder)(ids[:, :-1], route="math").logits[0].log_softmax(-1)
    reply, _ = ask(client, "math", PROMPT, echo=True, logprobs=1, max_tokens=0)
    wanted = rows[range(len(rows)), ids[0, 1:]].tolist()
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("engine", FLAGS)
def test_a_merge_is_served_with_one_command(merged, engine, family):
    folder = merged(family, engine)
    with server(routed_command(engine, folder, *FLOAT32_FLAGS[engine])) as client:
        children = client.process.children(recursive=True)
        assert_answers_as_transformers(client, folder, folder)
        assert_scores_as_transformers(client, folder)
        options = {"response_format": forms.ORDER} | forms.LENGTH
        forms.Order.model_validate_json(ask(client, "math", PROMPT, extra_body=options)[1])
    assert children and not psutil.wait_procs(children, timeout=60)[1]


@pytest.fixture(scope="module")
def export(merged):
    folder = merged("llama", "vllm")
    mediator_hf.export(folder, out=folder.with_name("export"), format="vllm")
    return folder.with_name("export")


def plain_vllm(export, *flags):
    program = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", export]
    return [*program, *FLAGS["vllm"], *FLOAT32_FLAGS["vllm"], *flags]


def test_a_plain_vllm_serve_loads_the_plugin(merged, export, official):
    command = plain_vllm(export, "--config", export / "vllm.yaml")
    with server(command, VLLM_PLUGINS="mediator", **official) as client:
        assert_answers_as_transformers(client, export, merged("llama", "vllm"))


def test_a_plain_vllm_serve_does_not_start_without_the_plugin(export, official):
    with (
        pytest.raises(RuntimeError, match="no expert would answer"),
        server(plain_vllm(export, "--config", export / "vllm.yaml"), **official),
    ):
        pass


def test_the_plugin_stops_a_vllm_without_our_worker(export, official):
    with (
        pytest.raises(RuntimeError, match="mediator: error: the deltas need our worker"),
        server(plain_vllm(export, "--enable-lora"), VLLM_PLUGINS="mediator", **official),
    ):
        pass


@pytest.mark.parametrize("flag", ["--tensor-parallel-size=2", "--data-parallel-size=2"])
def test_vllm_runs_it_in_several_processes(merged, export, official, flag, tmp_path):
    folder = shutil.copytree(export, tmp_path / "export")
    command = routed_command("vllm", folder, *FLOAT32_FLAGS["vllm"], flag)
    with server(command, **official) as client:

        def versions():
            """Each request has a new connection, which may go to any of vLLM's API servers."""
            replies = [json.loads(fetch(client, "/v1/models/math")[1]) for _ in range(20)]
            return {reply["system_fingerprint"] for reply in replies}

        first = versions()
        with (folder / "engine.json").open("a") as manifest:
            manifest.write("\n")
        client.process.send_signal(signal.SIGHUP)
        wait_until(lambda: time.sleep(0.5) or versions().isdisjoint(first))
        assert reload(client)[0] == (409 if "data" in flag else 200)
        for _ in range(3):
            assert_answers_as_transformers(client, folder, merged("llama", "vllm"))
        options = {"model": "math", "max_tokens": 20, "temperature": 0, "stream": True}
        stream = client.completions.create(**PROMPT, **options)
        client.process.terminate()
        assert [*stream][-1].choices[0].finish_reason == "length"
