"""The plugin is tested on a stand-in. `make test-engines` has the real vLLM."""

import asyncio
import importlib.metadata
import json
import pkgutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import speaking
import torch
import yaml
from engine_stand_ins import install_vllm
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from mediator_hf import OptionError
from mediator_hf.exporting.vllm_manifest import WORKER, VllmManifest
from mediator_hf.runtime.routes import Reason, resolve_route
from mediator_hf.serving.engines.vllm import launch
from mediator_hf.serving.engines.vllm.tickets import Ticket

TOKENIZER = speaking.TOKENIZER


class Invalid(ValueError):
    pass


class Overloaded(Exception):
    http_status = 429


class VllmClient:
    """Its scores show whether it was given a route, unless that is the probe that it `skips`.

    Its workers have the export's capacity, with the changes in `room`.
    """

    def __init__(self, skips=None, worker=WORKER, device="cuda", **room):
        parallel = {"_api_process_count": 2, "_api_process_rank": 1, "worker_cls": worker}
        self.room, self.export = room, None
        self.vllm_config = SimpleNamespace(
            device_config=SimpleNamespace(device_type=device),
            scheduler_config=SimpleNamespace(enable_chunked_prefill=True),
            structured_outputs_config=SimpleNamespace(backend="xgrammar"),
            parallel_config=SimpleNamespace(**parallel),
        )
        self.model_config, self.skips = (
            SimpleNamespace(max_model_len=256, logprobs_mode="raw_logits"),
            skips,
        )
        self.asked = []

    def shutdown(self, timeout):
        self.asked.append("shutdown")

    async def collective_rpc(self, method):
        capacity = VllmManifest.read(self.export, "vllm").capacity
        return [capacity.model_copy(update=self.room).model_dump_json()]

    async def generate(self, prompt, params, request_id, lora_request):
        self.asked.append((prompt["prompt_token_ids"], params, lora_request))
        if params.get("max_tokens") == 77:
            raise Overloaded("The queue is full.")
        applied = lora_request and f"probe of {self.skips}" not in lora_request.ticket.terms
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
        return SimpleNamespace(name=name, number=number, ticket=Ticket.parse(path))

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
        client.export = folder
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
    engine, experts = VllmClient(), VllmManifest.read(exported, "vllm").experts
    with TestClient(plugin_app(engine), "http://localhost") as http:

        def chat(expert, **fields):
            body = {"model": "merged", "messages": speaking.chat(expert)} | fields
            return http.post("/v1/chat/completions", json=body).json(), *engine.asked[-1]

        reply, prompt, params, adapter = chat("chat", seed=-1, presence_penalty=0.5)
        assert (reply["expert"], reply["choices"][0]["message"]["content"]) == ("chat", "abc")
        assert TOKENIZER.decode(prompt) == speaking.expert_prompt("chat", speaking.chat("chat"))
        assert adapter.ticket.terms == {experts["chat"].id: [1]}
        # The other API server has the odd numbers.
        assert adapter.number % 2 == 0 and chat("chat")[-1] == adapter
        wanted = {"temperature": 0.3, "top_k": 30, "top_p": 0.9, "stop_token_ids": [0]}
        wanted |= {"presence_penalty": 0.5, "frequency_penalty": 0, "repetition_penalty": 1}
        assert params.items() > (wanted | {"ignore_eos": True, "seed": 2**63 - 1}).items()

        reply, _, params, blend = chat("qa", route={"qa": 0.32, "code": 0.68})
        assert reply["route"] == pytest.approx({"code": 0.68, "qa": 0.32})
        shares = {experts[name].id: [share] for name, share in reply["route"].items()}
        assert blend.ticket.terms == {key: pytest.approx(value) for key, value in shares.items()}
        assert blend.number != adapter.number and blend.name != adapter.name
        assert params["temperature"] == 0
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


def test_the_routers_coefficients_are_run_as_they_are(plugin_app, preparer, monkeypatch):
    app = plugin_app(engine := VllmClient())
    route = resolve_route({"math": 5, "code": 3}, preparer.config, 1)
    routed_to(app, replace(route, coefficients=route.coefficients * -1.25), monkeypatch)
    with TestClient(app, "http://localhost") as http:
        reply = http.post("/v1/completions", json={"prompt": "a"}).json()
    assert reply["route"] == {"math": -0.78125, "code": -0.46875}
    assert sorted(engine.asked[-1][-1].ticket.terms.values()) == [[-0.78125], [-0.46875]]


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
        (VllmClient(worker="auto"), "need our worker. Add --config .*vllm.yaml"),
        (VllmClient(max_rank=1), "needs a max_rank of 256"),
        (VllmClient(tensors={}), "needs deltas on model"),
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
