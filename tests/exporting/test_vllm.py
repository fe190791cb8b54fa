"""An export for vLLM holds the deltas as they are. tests/serving applies them."""

import json

import pytest
import torch
from oracles import NAMES, batch, load
from safetensors.torch import load_file
from stored import expert_file, read_config, specs_by_tensor

from mediator_hf import OptionError, RepositoryError, export
from mediator_hf.exporting.vllm_manifest import VllmManifest


@pytest.fixture(scope="module")
def merged(tiny_merge):
    return tiny_merge("auto")


@pytest.fixture(scope="module")
def exported(merged, shared_folder):
    def build(place):
        export(merged, out=place / "export", format="vllm")

    return shared_folder("an export for vLLM", build) / "export"


def test_every_delta_is_exported_as_it_was_stored(merged, exported):
    config, manifest = read_config(merged), VllmManifest.read(exported, "vllm")
    for record in config["experts"][: len(NAMES)]:
        specs, wanted = specs_by_tensor(config, record), {}
        for key, tensor in load_file(expert_file(merged, record["name"])).items():
            index, buffer = key.split(".")
            wanted[f"{config['tensor_names'][int(index)]}/{specs[int(index)]}/{buffer}"] = tensor
        path = exported / "experts" / f"expert-{manifest.experts[record['name']].id}.safetensors"
        torch.testing.assert_close(load_file(path), wanted, atol=0, rtol=0)


def test_the_exported_router_is_the_merges(merged, exported):
    routes = (load(folder).route(**batch()) for folder in (merged, exported / "router"))
    assert torch.equal(*(route.weights for route in routes))


def test_a_rank_cuts_nothing(merged, exported, tmp_path):
    report = export(merged, out=tmp_path / "out", format="vllm", rank=1)
    assert "cut nothing" in str(report)
    assert VllmManifest.read(tmp_path / "out", "vllm") == VllmManifest.read(exported, "vllm")


def test_deltas_of_fused_experts_are_left_out_only_when_asked(tiny_merge, tmp_path):
    merged, out = tiny_merge("lossless", "mixtral"), tmp_path / "out"
    with pytest.raises(OptionError, match=r"experts\.down_proj.*--target vllm.*--accept-loss"):
        export(merged, out=out, format="vllm")
    report = export(merged, out=out, format="vllm", accept_loss="deltas")
    omitted = report.adapters["math"].omitted
    assert omitted and all(".mlp." in name for name in omitted)
    assert "not measured" in str(report)
    assert not any(".mlp." in name for name in VllmManifest.read(out, "vllm").capacity.tensors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engine": "llama.cpp"}, "exported for llama.cpp.*--format vllm"),
        ({"version": 1}, "exported by another release.*--format vllm"),
        ({"experts": {"math": {"id": "../math", "bytes": 1}}}, "engine.json: experts: math: id"),
        ({"mixes": {"topic.math": {"math": [1]}}}, "topic.math needs 4 coefficients"),
        ({}, "router is missing"),
    ],
)
def test_a_damaged_or_old_export_is_refused(exported, tmp_path, change, message):
    fields = json.loads((exported / "engine.json").read_text())
    (tmp_path / "engine.json").write_text(json.dumps(fields | change))
    with pytest.raises(RepositoryError, match=message):
        VllmManifest.read(tmp_path, "vllm")
