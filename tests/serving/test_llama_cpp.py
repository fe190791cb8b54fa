"""Our client of llama-server is tested on a stand-in. `make test-engines` has the real one."""

import asyncio
import json
from dataclasses import replace

import pytest
import speaking
from aiohttp import web
from aiohttp.test_utils import TestServer
from engine_stand_ins import by_layer, prepared

from mediator_hf import OptionError
from mediator_hf.exporting.manifest import Manifest
from mediator_hf.serving.engines.llama_cpp.engine import LlamaCppEngine, LlamaServer
from mediator_hf.serving.export_preparation import BANNED

TOKENIZER = speaking.TOKENIZER


def from_llama_server(generation, *streams):
    """Return the answer's tokens and the requests, if each request gets the next stream."""
    asked = []

    async def complete(request):
        assert request.headers["Authorization"] == "Bearer key"
        asked.append(await request.json())
        if not asked[-1].get("stream"):
            return web.json_response(streams[len(asked) - 1])
        return web.Response(
            text="".join(f"data: {json.dumps(e)}\n\n" for e in streams[len(asked) - 1])
        )

    async def answer():
        app = web.Application()
        app.router.add_post("/completion", complete)
        async with TestServer(app) as server:
            manifest = Manifest(engine="llama.cpp", adapters=["math", "code"], probes=["attn_q"])
            client = LlamaServer(str(server.make_url("")), "key", manifest)
            return [token async for token in LlamaCppEngine(client, TOKENIZER).generate(generation)]

    return asyncio.run(answer()), asked


def stream(*tokens, stop_type="eos"):
    events = [
        {"stop": False, "tokens": [token], "content": "", "tokens_predicted": count}
        for count, token in enumerate(tokens, 1)
    ]
    return [*events, {"stop": True, "stop_type": stop_type, "tokens_predicted": len(tokens)}]


def test_llama_server_gets_every_scale_and_goes_past_other_end_tokens(preparer):
    generation = prepared(preparer, route={"code": 3, "base": 1})
    tokens, (first, second) = from_llama_server(generation, stream(7, 3), stream(8, 0, 9))
    assert tokens == [7, 3, 8, 0]
    assert [entry["scale"] for entry in first["lora"]] == [0, 0.75, 0]
    assert (first["temperature"], first["repeat_penalty"], first["n_predict"]) == (0, 1.8, 9)
    assert (second["prompt"], second["n_predict"]) == ([*generation.prompt, 7, 3], 7)


def test_llama_server_gets_any_coefficients_unless_they_differ_by_layer(preparer):
    generation = prepared(preparer)
    route = generation.route
    alike = replace(route, coefficients=(route.coefficients * -1.25).expand(1, 4, -1))
    _, [body] = from_llama_server(replace(generation, route=alike), stream(0))
    assert [entry["scale"] for entry in body["lora"]] == [-1.25, 0, 0]
    with pytest.raises(OptionError, match=r"llama\.cpp cannot run .* by layer, .* gives math"):
        from_llama_server(replace(generation, route=by_layer(route)))


def test_llama_server_cannot_end_before_the_least_length(preparer):
    generation = prepared(preparer, generation_config='{"min_new_tokens": 2}')
    tokens, (first, second) = from_llama_server(
        generation, stream(7, 8, stop_type="limit"), stream(0)
    )
    assert tokens == [7, 8, 0]
    assert (first["logit_bias"], first["n_predict"], second["logit_bias"]) == ([[0, BANNED]], 2, [])


def test_llama_server_gets_penalties_as_biases_on_the_written_tokens(preparer):
    fields = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "logit_bias": {"8": 1}}
    replies = [{"tokens": [token]} for token in (7, 7, 8, 0)]
    tokens, asked = from_llama_server(prepared(preparer, **fields), *replies)
    assert tokens == [7, 7, 8, 0]
    biases = [dict(body["logit_bias"]) for body in asked]
    assert biases == [{8: 1}, {8: 1, 7: -0.75}, {8: 1, 7: -1.25}, {8: 0.25, 7: -1.25}]


def test_tokens_that_llama_server_leaves_out_of_its_stream_come_back(preparer):
    owl = TOKENIZER.encode("🦉")
    events = [
        {"stop": False, "tokens": owl[-1:], "content": "🦉", "tokens_predicted": 4},
        {"stop": False, "tokens": [0], "content": "", "tokens_predicted": 5},
    ]
    assert from_llama_server(prepared(preparer), events)[0] == [*owl, 0]


@pytest.mark.parametrize("events", [stream(7)[:1], [{"error": {"message": "full"}}]])
def test_a_broken_stream_is_a_failure_and_no_short_answer(preparer, events):
    with pytest.raises(RuntimeError, match="llama-server"):
        from_llama_server(prepared(preparer), events)
