"""An export for vLLM holds the deltas as they are. tests/serving applies them."""

import json

import pytest
import tiny
import torch
from oracles import NAMES, batch, load
from safetensors.torch import load_file
from stored import expert_file, read_config, specs_by_tensor
from transformers import AutoModelForCausalLM, NemotronHConfig

from mediator_hf import OptionError, RepositoryError, export, merge
from mediator_hf.exporting.vllm_experts import unpacked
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


@pytest.mark.usefixtures("no_self_check")
def test_a_hybrid_is_refused_at_once_or_keeps_its_saved_names(tmp_path):
    """Nemotron-H has convolutions and gated norms, and "model" is "backbone" in its files."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "mamba_num_heads": 4, "mamba_head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "n_groups": 1}
    config = NemotronHConfig(
        **sizes, ssm_state_size=8, vocab_size=tiny.VOCABULARY_SIZE, hybrid_override_pattern="M*"
    )
    base, merged, out = AutoModelForCausalLM.from_config(config), tmp_path / "m", tmp_path / "out"
    experts = {"math": tiny.save(tiny.fine_tuned(base, "math"), tmp_path / "math")}
    merge(base=tiny.save(base, tmp_path / "base"), experts=experts, recipe="lossless", out=merged)
    with pytest.raises(OptionError, match=r"vLLM cannot add deltas to model.layers.0.mixer"):
        export(merged, out=out, format="vllm")
    assert not out.exists()

    omitted = export(merged, out=out, format="vllm", accept_loss="deltas").adapters["math"].omitted
    assert {"model.layers.0.mixer.norm.weight", "model.layers.0.mixer.conv1d.weight"} < {*omitted}
    manifest = VllmManifest.read(out, "vllm")
    tensors = manifest.capacity.tensors
    assert "backbone.layers.0.norm.weight" in tensors
    assert tensors["backbone.layers.1.mixer.q_proj.weight"].layer == 1
    stored = load_file(out / "experts" / f"expert-{manifest.experts['math'].id}.safetensors")
    names = {tensor.stored_as for tensor in tensors.values()}
    assert unpacked(stored, manifest.capacity).keys() == names
    assert names < load_file(out / "model.safetensors").keys()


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
