"""The worker's sites are put on a stock model of transformers, and compared with dense weights.

`make test-engines` has the real vLLM, and so the placing of tensors in its models.
"""

import asyncio
import copy
import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import every_encoding
import pytest
import tiny
import torch
from every_encoding import ROUTES, scales_of, stock_model
from oracles import close, random_delta
from safetensors.torch import load_file, save_file
from stored import content_id
from torch import nn

import mediator_hf
from mediator_hf import OptionError
from mediator_hf.exporting.vllm_manifest import VllmManifest
from mediator_hf.runtime.deltas import Delta, Whole
from mediator_hf.runtime.errors import ExpertError
from mediator_hf.serving.engines.vllm.expert_store import ExpertStore
from mediator_hf.serving.engines.vllm.tickets import NAME_PREFIX, PROBE_PREFIX, Ticket
from mediator_hf.serving.engines.vllm.worker import sites
from mediator_hf.serving.engines.vllm.worker.manager import RouteManager
from mediator_hf.serving.engines.vllm.worker.parts import Matrix, Vector
from mediator_hf.serving.engines.vllm.worker.slicing import block

IDS = torch.tensor([[40, 7, 300, 41, 99]])


@pytest.mark.parametrize("encoding", every_encoding.ENCODINGS)
@pytest.mark.parametrize("rank", [5, 6, 7])
def test_a_block_of_a_delta_is_that_block_of_its_matrix(encoding, rank):
    shape = torch.Size((21, 601))
    spec, stored, dense = random_delta(encoding.replace("whole", "grid"), shape, rank=rank)
    delta = Whole.of(dense) if encoding == "whole" else Delta.from_spec(spec, shape, **stored)
    for rows, columns in [(range(3, 10), range(601)), (range(21), range(299, 598))]:
        part, wanted = block(delta, rows, columns), dense[rows][:, columns]
        close(part.dense(torch.zeros(wanted.shape)), wanted, 1e-6)
        assert part.damage() is None
        # A view would keep the other workers' parts in memory.
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in part.buffers())


class Layer(nn.Module):
    """A linear layer that multiplies through a `quant_method`, as those of vLLM do."""

    def __init__(self, stock):
        super().__init__()
        self.weight, self.bias = stock.weight, stock.bias
        self.quant_method = Method()

    def forward(self, x):
        return self.quant_method.apply(self, x, self.bias)


class Method:
    def apply(self, layer, x, bias):
        return nn.functional.linear(x, layer.weight, bias)


class Worker:
    """Runs one row of IDS for each ticket, in steps of up to `routes` distinct ones."""

    def __init__(self, base, manifest, routes):
        self.model, tensors, found = copy.deepcopy(base), manifest.capacity.tensors, []
        for owner in {name.rpartition(".")[0] for name in tensors}:
            module, name, bias = self.model.get_submodule(owner), f"{owner}.weight", f"{owner}.bias"
            centre, axes = module.weight.data.clone(), [*map(range, module.weight.shape)]
            if centre.ndim == 1:
                scale = Vector(name, tensors[name], centre, *axes, centre)
                found.append(sites.NormSite(module, [scale], neutral=1, spans_states=True))
            elif isinstance(module, nn.Embedding):
                found.append(sites.EmbeddingSite(module, [Matrix(name, tensors[name], *axes)]))
            else:
                self.model.set_submodule(owner, layer := Layer(module))
                kind = sites.HeadSite if owner == "lm_head" else sites.LinearSite
                found.append(site := kind(layer, [Matrix(name, tensors[name], *axes)]))
                if bias in tensors:
                    values = layer.bias.data
                    site.vectors.append(Vector(bias, tensors[bias], values, axes[0], 0 * values))
        self.manager = RouteManager(found, manifest, routes, 64, torch.empty(0), lambda: None)

    def begin(self, tickets):
        numbers = [number if ticket else 0 for number, ticket in enumerate(tickets, 1)]
        requests = [
            SimpleNamespace(lora_name=f"{NAME_PREFIX}{n}", lora_int_id=n, lora_path=ticket.text())
            for n, ticket in zip(numbers, tickets, strict=True)
            if ticket
        ]
        by_token = [number for number in numbers for _ in IDS[0]]
        mapping = SimpleNamespace(index_mapping=by_token, prompt_mapping=numbers)
        self.manager.set_active_adapters(requests, mapping)

    @torch.no_grad()
    def last_logits(self, tickets):
        self.begin(tickets)
        # Like vLLM's, this model has all the tokens on one axis.
        positions = torch.arange(IDS.shape[1]).repeat(1, len(tickets))
        ids, row = IDS.repeat(1, len(tickets)), (positions == 0).cumsum(1)
        mask = (row == row.T).tril()[None, None]
        states = self.model.model(ids, mask, positions, use_cache=False)[0][0]
        return self.model.lm_head(states[IDS.shape[1] - 1 :: IDS.shape[1]])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("worker")
    base = tiny.base_model("llama", num_hidden_layers=2, attention_bias=True)
    merged, models = every_encoding.merge_of(base, home)
    mediator_hf.export(merged, out=home / "export", format="vllm")
    return SimpleNamespace(export=home / "export", models=models)


def store_of(export):
    manifest = VllmManifest.read(export, "vllm")
    return closing(ExpertStore(export, manifest, manifest.capacity))


@pytest.fixture(scope="module")
def store(built):
    with store_of(built.export) as store:
        yield store


def tickets_of(store, routes):
    async def gather():
        return [await store.ticket(scales_of(route)) for route in routes]

    return asyncio.run(gather())


@torch.no_grad()
def expected(built, routes):
    return torch.cat([stock_model(built.models, route)(IDS).logits[:, -1] for route in routes])


def test_experts_blends_and_mixes_are_exact_in_one_batch(built, store):
    worker = Worker(built.models["base"], store.manifest, len(ROUTES))
    for routes in (ROUTES, ROUTES[::-1], ROUTES[:1], ["base"]):
        close(worker.last_logits(tickets_of(store, routes)), expected(built, routes))


def test_experts_are_read_on_demand_and_make_way(built, store):
    capacity = store.capacity.model_copy(update={"max_route_experts": 2})
    manifest = store.manifest.model_copy(update={"capacity": capacity})
    worker = Worker(built.models["base"], manifest, routes=1)
    assert not worker.manager.experts.held
    for route in ["math", "code", "qa", "math", ROUTES[4], "qa", "code", ROUTES[4]]:
        close(worker.last_logits(tickets_of(store, [route])), expected(built, [route]))
        assert len(worker.manager.experts.held) <= 2


def test_only_another_versions_experts_make_way_for_lack_of_room(built, store):
    worker = Worker(built.models["base"], store.manifest, routes=4)
    worker.manager.experts.room = 0
    with store_of(built.export) as newer:
        steps = [(store, "math", 1), (store, "code", 2), (newer, "qa", 1), (store, "math", 1)]
        for version, route, held in steps:
            close(worker.last_logits(tickets_of(version, [route])), expected(built, [route]))
            assert len(worker.manager.experts.held) == held


def test_one_compiled_graph_follows_every_route(built, store):
    worker = Worker(built.models["base"], store.manifest, 3)
    worker.model.model = torch.compile(worker.model.model, fullgraph=True, backend="aot_eager")
    worker.last_logits([None] * 3)
    with torch.compiler.set_stance("fail_on_recompile"):
        for routes in (ROUTES[:3], ROUTES[-3:]):
            close(worker.last_logits(tickets_of(store, routes)), expected(built, routes))


def test_every_kind_of_module_has_a_probe_that_changes_the_answer(built, store):
    worker = Worker(built.models["base"], store.manifest, 1)
    assert len(store.capacity.kinds) == 12
    for kind in store.capacity.kinds:
        probed, plain = worker.last_logits([Ticket("", {PROBE_PREFIX + kind: [1.0]}), None])
        assert (probed - plain).abs().max() > 0.01
        close(plain, expected(built, ["base"])[0])


def test_tokens_whose_routes_are_unknown_are_an_error(built, store):
    worker = Worker(built.models["base"], store.manifest, 2)
    worker.begin(tickets_of(store, ["math", "code"]))
    with torch.no_grad(), pytest.raises(RuntimeError, match="routes are unknown"):
        worker.model.lm_head(torch.zeros(3, 64))
    with torch.no_grad(), pytest.raises(RuntimeError, match="the step has 10 tokens"):
        worker.model.model.norm(torch.ones(2, 10, 64))


def test_a_damaged_expert_fails_only_its_own_requests_until_it_is_mended(built, tmp_path):
    with store_of(export := shutil.copytree(built.export, tmp_path / "export")) as store:
        path = export / "experts" / f"expert-{store.manifest.experts['qa'].id}.safetensors"
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        with pytest.raises(ExpertError, match=r"The expert qa cannot be loaded.* damaged"):
            tickets_of(store, ["qa"])
        path.write_bytes(content)
        [mended] = tickets_of(store, ["qa"])
        # A newer export may take this one's place while it is served.
        shutil.rmtree(export)
        worker = Worker(built.models["base"], store.manifest, 2)
        logits = worker.last_logits([mended, *tickets_of(store, ["math"])])
    close(logits, expected(built, ["qa", "math"]))


def test_a_delta_of_the_wrong_size_never_reaches_a_worker(built, tmp_path):
    export = shutil.copytree(built.export, tmp_path / "export")
    fields = json.loads((export / "engine.json").read_text())
    tensors = load_file(export / "experts" / f"expert-{fields['experts']['qa']['id']}.safetensors")
    key = next(key for key in tensors if key.endswith("/codes"))
    tensors[key] = tensors[key][:-1]
    fields["experts"]["qa"]["id"] = content_id(tensors)
    save_file(tensors, export / "experts" / f"expert-{content_id(tensors)}.safetensors")
    fields["capacity"]["max_route_experts"] = 2
    (export / "engine.json").write_text(json.dumps(fields))
    with store_of(export) as store:
        with pytest.raises(ExpertError, match="codes has the wrong shape"):
            tickets_of(store, ["qa"])
        with pytest.raises(OptionError, match="blends 3 experts, but vLLM was started for 2"):
            tickets_of(store, ["topic:math"])
