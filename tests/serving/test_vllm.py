"""The plugin and its blends are tested on a stand-in. `make test-engines` has the real vLLM."""

import asyncio
import importlib.metadata
import json
import pkgutil
import re
import shutil
import sys
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import speaking
import torch
import yaml
from engine_stand_ins import by_layer, install_vllm
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from mediator_hf import OptionError
from mediator_hf.runtime.routes import Reason, resolve_route
from mediator_hf.serving.engines.vllm import blends, launch
from mediator_hf.serving.engines.vllm.blends import WEIGHTS_FILE
from mediator_hf.serving.engines.vllm.rounding import rounded_route, rounded_weights

TOKENIZER = speaking.TOKENIZER
WEIGHTS = st.dictionaries(st.sampled_from("abcde"), st.floats(1e-3, 1), min_size=1)


@settings(derandomize=True, deadline=None)
@given(WEIGHTS, st.none() | st.sets(st.sampled_from("abcde")), st.integers(1, 12))
def test_rounding_stays_near_and_is_stable(weights, experts, steps):
    ordered = sorted(weights.items(), key=lambda part: -part[1])
    route = {name: weight / sum(weights.values()) for name, weight in ordered}
    blend = experts and dict.fromkeys(experts, 1.0)
    rounded = rounded_weights(route, blend, steps)
    assert sum(rounded.values()) == pytest.approx(1)
    assert rounded.keys() <= route.keys()
    assert all(abs(rounded.get(name, 0) - route[name]) < 1.5 / steps for name in route)
    assert rounded_weights(rounded, blend, steps) == pytest.approx(rounded)


def test_rounding_keeps_the_fallbacks_blend_whole():
    blend = dict.fromkeys("abcdefg", 1.0)
    even = dict.fromkeys(blend, 1 / 7)
    assert rounded_weights(even, blend, 4) == pytest.approx(even)
    partly_fallback = dict.fromkeys(blend, 0.3 / 7) | {"a": 0.7 + 0.3 / 7}
    wanted = dict.fromkeys(blend, 0.25 / 7) | {"a": 0.75 + 0.25 / 7}
    assert rounded_weights(partly_fallback, blend, 4) == pytest.approx(wanted)
    assert rounded_weights({"b": 0.7, "a": 0.3}, blend, 4) == {"b": 0.75, "a": 0.25}


def test_only_shares_of_a_whole_are_rounded_and_the_lead_expert_stays(preparer):
    route = replace(resolve_route({"math": 5, "code": 3}, preparer.config, 1), lead_experts=[2])
    rounded = rounded_route(route, None, 2)
    assert (rounded.coefficients.tolist(), rounded.leaders) == ([[0.5, 0.5, 0, 0, 0]], ["qa"])
    negative = route.coefficients + torch.tensor([0.7, -0.7, 0, 0, 0])
    for coefficients in (route.coefficients * 1.3, negative, route.coefficients.expand(1, 4, -1)):
        free = replace(route, coefficients=coefficients)
        assert rounded_route(free, None, 2).coefficients.equal(coefficients)


def adapter_for(adapters, weights):
    """Return the key and the tensors of the adapter that a store of `adapters` has for a route."""

    async def take():
        with closing(blends.BlendStore(adapters, 2, 8)) as store:
            async with store.adapter(weights) as adapter:
                return adapter.key, load_file(adapter.folder / WEIGHTS_FILE)

    return asyncio.run(take())


def test_vllm_knows_an_adapter_by_its_content_and_coefficients(exported, tmp_path):
    math, qa = exported / "adapters" / "math", exported / "adapters" / "qa"
    copied = shutil.copytree(math, tmp_path / "copy")
    key, _ = adapter_for({"a": math, "b": qa}, {"a": 0.25, "b": 0.75})
    assert adapter_for({"y": qa, "x": copied}, {"y": 0.75, "x": 0.25})[0] == key
    assert adapter_for({"a": qa, "b": math}, {"a": 0.25, "b": 0.75})[0] != key
    assert adapter_for({"a": math, "b": qa}, {"a": 0.2500001, "b": 0.75})[0] != key
    assert adapter_for({"a": math}, {"a": 1})[0] != adapter_for({"a": qa}, {"a": 1})[0]


def test_a_lone_expert_is_scaled_by_its_coefficient(exported):
    adapters = {"math": exported / "adapters" / "math"}
    (_, whole), (_, scaled) = (adapter_for(adapters, {"math": scale}) for scale in (1, -0.5))
    stem = "base_model.model.model.layers.0.mlp.up_proj.lora_"

    def product(tensors):
        return tensors[f"{stem}B.weight"] @ tensors[f"{stem}A.weight"]

    torch.testing.assert_close(product(scaled), -0.5 * product(whole))


def test_blends_are_bounded_and_none_goes_while_it_is_used(exported, monkeypatch):
    monkeypatch.setattr(blends, "RELEASE_SECONDS", 0)
    store = blends.BlendStore({n: exported / "adapters" / n for n in speaking.SYSTEMS}, 2, 8)
    first, second, third = ({"math": share, "qa": 1 - share} for share in (0.25, 0.5, 0.75))

    async def use():
        async with AsyncExitStack() as stack:
            _, kept = await stack.enter_async_context(store.adapter(first))
            async with store.adapter(second) as (_, dropped):
                waiting = asyncio.create_task(stack.enter_async_context(store.adapter(third)))
                assert not (await asyncio.wait([waiting], timeout=0.05))[0]
                async with store.adapter(dict(reversed(first.items()))) as (_, again):
                    assert again == kept
            _, last = await waiting
            assert {*kept.parent.iterdir()} == {
                kept,
                last,
                kept.with_name("adapters"),
            } and not dropped.exists()
            with pytest.raises(OptionError, match=r"has rank 12, but .* is 8"):
                await stack.enter_async_context(store.adapter(first | {"code": 1}))

    asyncio.run(use())
    store.close()


class Invalid(ValueError):
    pass


class Overloaded(Exception):
    http_status = 429


class VllmClient:
    """Its scores show which adapter it was given, unless it `skips` that one."""

    def __init__(self, skips=None, rank=8, device="cuda"):
        lora = SimpleNamespace(max_lora_rank=rank) if rank else None
        self.vllm_config = SimpleNamespace(
            lora_config=lora,
            device_config=SimpleNamespace(device_type=device),
            scheduler_config=SimpleNamespace(enable_chunked_prefill=True),
            structured_outputs_config=SimpleNamespace(backend="xgrammar"),
            parallel_config=SimpleNamespace(_api_process_count=2),
        )
        self.model_config, self.skips = (
            SimpleNamespace(max_model_len=256, logprobs_mode="raw_logits"),
            skips,
        )
        self.asked = []

    def shutdown(self, timeout):
        self.asked.append("shutdown")

    async def add_lora(self, request):
        assert (request.path / "adapter_config.json").exists()

    async def generate(self, prompt, params, request_id, lora_request):
        self.asked.append((prompt["prompt_token_ids"], params, lora_request))
        if params.get("max_tokens") == 77:
            raise Overloaded("The queue is full.")
        applied = lora_request and lora_request.name != f"probe of {self.skips}"
        logprobs = [{5: SimpleNamespace(logprob=-1.0 if applied else -2.0)}]
        for tokens in (TOKENIZER.encode("ab"), [*TOKENIZER.encode("c"), 0]):
            yield SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=tokens, logprobs=logprobs, finish_reason=None)]
            )


@pytest.fixture
def plugin_app(exported, tmp_path, monkeypatch):
    """plugin_app(client) is a stand-in for vLLM's application, with the plugin in it."""
    install_vllm(tmp_path, monkeypatch)

    def lora_request(name, number, path):
        return SimpleNamespace(name=name, number=number, path=type(exported)(path))

    params = {"SamplingParams": dict, "RequestOutputKind": SimpleNamespace(DELTA=1)}
    params["StructuredOutputsParams"] = dict
    modules = {
        "exceptions": {"VLLMValidationError": Invalid, "GracefulHTTPError": Overloaded},
        "sampling_params": params,
    }
    for name, experts in (modules | {"lora.request": {"LoRARequest": lora_request}}).items():
        monkeypatch.setitem(sys.modules, f"vllm.{name}", SimpleNamespace(**experts))
    monkeypatch.setattr("prometheus_client.REGISTRY", SimpleNamespace(register=id))

    def build(client, folder=exported, **flags):
        [entry] = importlib.metadata.entry_points(group=launch.PLUGIN_GROUP, name="mediator")
        anything = Route(
            "/{path:path}", lambda _: PlainTextResponse("vLLM"), methods=["GET", "POST"]
        )
        plugin, app = entry.load()(), Starlette(routes=[anything])
        plugin.attach_router(app)
        usual = {"host": "127.0.0.1", "uds": None, "api_key": None, "allowed_origins": ["*"]}
        arguments = SimpleNamespace(
            model=str(folder), served_model_name=["merged"], **usual | flags
        )
        asyncio.run(plugin.init_state(client, app.state, arguments))
        return app

    yield build
    for name in ("engine", "loader"):
        sys.modules.pop(f"mediator_hf.serving.engines.vllm.{name}", None)


def test_the_plugin_answers_in_vllms_place(plugin_app, exported):
    engine = VllmClient()
    with TestClient(plugin_app(engine), "http://localhost") as http:

        def chat(expert, **fields):
            body = {"model": "merged", "messages": speaking.chat(expert)} | fields
            return http.post("/v1/chat/completions", json=body).json(), *engine.asked[-1]

        reply, prompt, params, adapter = chat("chat", seed=-1, presence_penalty=0.5)
        assert (reply["expert"], reply["choices"][0]["message"]["content"]) == ("chat", "abc")
        assert TOKENIZER.decode(prompt) == speaking.expert_prompt("chat", speaking.chat("chat"))
        assert adapter.name == adapter_for({"a": exported / "adapters" / "chat"}, {"a": 1})[0]
        assert 0 < adapter.number < 2**31 and not adapter.path.is_relative_to(exported)
        wanted = {"temperature": 0.3, "top_k": 30, "top_p": 0.9, "stop_token_ids": [0]}
        wanted |= {"presence_penalty": 0.5, "frequency_penalty": 0, "repetition_penalty": 1}
        assert params.items() > (wanted | {"ignore_eos": True, "seed": 2**63 - 1}).items()

        reply, _, params, adapter = chat("qa", route={"qa": 0.32, "code": 0.68})
        assert reply["route"] == pytest.approx({"code": 0.68, "qa": 0.32})
        adapters = {name: exported / "adapters" / name for name in ("code", "qa")}
        key, tensors = adapter_for(adapters, {"code": 0.68, "qa": 0.32})
        assert (adapter.name, params["temperature"]) == (key, 0)
        torch.testing.assert_close(load_file(adapter.path / WEIGHTS_FILE), tensors)
        assert chat("qa", model="base")[-1] is None
        too_many = json.dumps({"eos_token_id": [*range(200)]})
        assert "at most" in chat("code", generation_config=too_many)[0]["detail"]

        overloading = {"model": "base", "prompt": "a", "max_tokens": 77}
        assert http.post("/v1/completions", json=overloading).status_code == 429
        assert len(http.get("/v1/models").json()["data"]) == 6
        assert http.post("/tokenize").text == http.get("/metrics").text == "vLLM"
        assert http.post("/v1/messages").status_code == 404
        for headers in ({"Host": "site.example"}, {"Origin": "https://site.example"}):
            assert http.post("/tokenize", headers=headers).status_code == 403


def test_what_vllms_flags_would_change_is_refused_by_name(plugin_app):
    fields = {"logprobs": 1, "response_format": {"type": "json_object"}, "seed": 0}
    with TestClient(plugin_app(VllmClient(device="cpu")), "http://localhost") as http:
        for name, value in fields.items():
            body = {"model": "base", "prompt": "a", "temperature": 1, name: value}
            assert http.post("/v1/completions", json=body).json()["error"]["param"] == name
        assert "Send SIGHUP" in http.post("/reload").json()["detail"]


def routed_to(app, route, monkeypatch):
    async def choose(prompt):
        return replace(
            route, probabilities=torch.ones(1, 5), reasons=(Reason("", "", 0, False, ""),)
        )

    monkeypatch.setattr(
        app.state.mediator_plugin.application.version.preparer.chooser.router, "route", choose
    )


def test_the_routers_blends_are_rounded_and_a_requests_are_not(plugin_app, preparer, monkeypatch):
    app, shares = plugin_app(VllmClient()), {"math": 5, "code": 3}
    routed_to(app, resolve_route(shares, preparer.config, 1), monkeypatch)
    with TestClient(app, "http://localhost") as http:
        routed = http.post("/v1/completions", json={"prompt": "a"}).json()
        asked = http.post("/v1/completions", json={"prompt": "a", "route": shares}).json()
    assert routed["route"] == pytest.approx({"math": 0.6, "code": 0.4})
    assert asked["route"] == {"math": 0.625, "code": 0.375}


def test_vllm_runs_any_coefficients_unless_they_differ_by_layer(plugin_app, preparer, monkeypatch):
    app, math = plugin_app(VllmClient()), resolve_route("math", preparer.config, 1)
    with TestClient(app, "http://localhost") as http:
        routed_to(app, replace(math, coefficients=math.coefficients * -1.25), monkeypatch)
        assert http.post("/v1/completions", json={"prompt": "a"}).json()["route"] == {"math": -1.25}
        routed_to(app, by_layer(math), monkeypatch)
        refusal = http.post("/v1/completions", json={"prompt": "a"})
    assert refusal.status_code == 400
    assert re.match("vLLM cannot run .* differ by layer, .* gives math", refusal.json()["detail"])


def test_the_plugin_needs_a_key_on_other_addresses(plugin_app):
    with pytest.raises(SystemExit, match="other machines can reach every address"):
        plugin_app(VllmClient(), host=None)
    with TestClient(plugin_app(VllmClient(), host=None, api_key=["a", "b"])) as http:
        assert [http.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
        assert http.get("/metrics", headers={"Authorization": "Bearer b"}).text == "vLLM"


@pytest.mark.parametrize(
    ("client", "message"),
    [
        (VllmClient(skips="lm_head"), "vLLM would ignore the deltas on lm_head, with"),
        (VllmClient(rank=None), "need LoRA to be on. Add --config .*vllm.yaml"),
        (VllmClient(rank=1), "--max-lora-rank is 1"),
    ],
)
def test_the_plugin_stops_a_vllm_that_would_lose_deltas(plugin_app, client, message):
    with pytest.raises(SystemExit, match=f"^mediator: error: .*{message}"):
        plugin_app(client)


def test_the_middleware_that_an_export_names_stops_a_vllm_without_the_plugin(exported):
    path = yaml.safe_load((exported / "vllm.yaml").read_text())["middleware"]
    # Exports hold this path, so it must go on working.
    assert path == "mediator_hf.serving.engines.vllm.plugin.RequirePlugin"
    app = Starlette(middleware=[Middleware(pkgutil.resolve_name(path))])
    with pytest.raises(OptionError, match="no expert would answer"):
        TestClient(app).get("/")
    app.state.mediator_plugin = True
    assert TestClient(app).get("/").status_code == 404


def test_the_plugin_says_how_to_export_a_model_that_is_no_export(plugin_app):
    with pytest.raises(SystemExit, match="mediator export MERGE --format vllm"):
        plugin_app(VllmClient(), speaking.merged())
