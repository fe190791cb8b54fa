"""Each delta goes to its layer's device, unless it is to stay on the host."""

import pytest
import torch
from oracles import batch, close, load

from mediator_hf import OptionError, devices
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime import loading
from mediator_hf.serving.engines.transformers import loader


@pytest.mark.parametrize("on_host", [False, True])
def test_each_delta_is_sent_to_its_layers_device(tiny_merge, on_host, monkeypatch):
    places = enumerate(("cuda:1", "disk", "cuda:2"))
    layers = {f"backbone.model.layers.{number}": place for number, place in places}
    sent, device_of = {}, loading.Load.device_of

    def pretend(self, key, model):
        self.device_map = {"": "cuda:0", **layers}
        sent[key] = device_of(self, key, model)
        return "cpu"

    monkeypatch.setattr(loading.Load, "device_of", pretend)
    config = load(tiny_merge("lossless"), deltas_on_host=on_host).config
    names, code = config.tensor_names, config.experts[1].id
    assert {device for key, device in sent.items() if key.startswith("router.")} == {"cpu"}
    for part, device in (("embed", "cuda:0"), (".0.", "cuda:1"), (".1.", "cpu"), (".2.", "cuda:2")):
        found = {sent[f"experts.{code}.{n}.tensor"] for n, name in enumerate(names) if part in name}
        assert found == {"cpu" if on_host else device}


def test_a_device_map_counts_each_layer_with_its_deltas(tiny_merge, tmp_path):
    folder = tiny_merge("lossless")
    centre = sum(parameter.nbytes for parameter in load(folder).parameters())
    options = {"device_map": "auto", "offload_folder": tmp_path}
    options["max_memory"] = {"cpu": int(3.2 * centre)}
    assert not hasattr(load(folder, deltas_on_host=True, **options), "hf_device_map")
    places = load(folder, **options).hf_device_map
    layers = [places.get(f"backbone.model.layers.{number}") for number in range(3)]
    assert layers == ["cpu", "disk", "disk"]
    assert all(name.startswith("backbone") for name in places)


def test_a_device_map_may_name_the_experts_and_the_router_or_not(tiny_merge, tmp_path):
    folder, parts = (
        tiny_merge("paper"),
        ("embed_tokens", "layers.0", "layers.2", "norm", "rotary_emb"),
    )
    layers = {f"backbone.model.{part}": "cpu" for part in parts} | {"backbone.lm_head": "cpu"}
    layers["backbone.model.layers.1"] = "disk"
    for extra in ({}, {"experts": "cpu", "router": "cpu"}):
        model = load(folder, device_map=(given := layers | extra), offload_folder=tmp_path)
        assert given == layers | extra
        close(model(**batch()).logits, load(folder)(**batch()).logits)


@pytest.mark.parametrize("option", [{"tp_plan": "auto"}, {"tp_size": 2}, {"device_mesh": object()}])
def test_tensor_parallelism_is_refused_at_load(tiny_merge, option):
    with pytest.raises(OptionError, match="vLLM"):
        load(tiny_merge("lossless"), **option)


def test_deltas_on_host_stay_when_the_model_moves(tiny_merge):
    for on_host, place in ((True, "cpu"), (False, "meta")):
        model = load(tiny_merge("paper"), deltas_on_host=on_host).to("meta")
        assert model.device.type == "meta"
        assert {buffer.device.type for buffer in model.experts.buffers()} == {place}


@pytest.mark.parametrize(
    ("free", "options", "expected"),
    [
        ((2, 2), {}, "cuda:0"),
        ((0.5, 2), {}, "cuda:1"),
        ((1, 1), {}, "auto"),
        ((1, 1), {"dtype": "bfloat16"}, "cuda:0"),
        ((2, 2), {"dtype": "float64"}, "auto"),
        ((2, 2), {"device": "cuda:1"}, "cuda:1"),
    ],
)
def test_the_server_uses_one_gpu_if_the_merge_fits(
    tiny_merge, free, options, expected, monkeypatch
):
    """`free` has each GPU's free memory, as a multiple of the merge's weights."""
    folder = tiny_merge("lossless")
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(devices, "free_memory", lambda gpu: size * free[gpu.index])
    monkeypatch.setattr(loader, "usable_device", lambda name: torch.device("cuda"))
    source = MergedRepository(folder)
    assert loader.TransformersLoader(folder, "merged", **options)._device_map(source) == expected
