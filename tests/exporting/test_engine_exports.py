"""Exports for vLLM and llama.cpp, as far as they can be checked without those engines."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
import torch
from oracles import NAMES, batch, close, load
from peft import PeftModel
from routers import beside_router

from mediator_hf import OptionError, OutputError, RepositoryError, export
from mediator_hf.compression.planning.targets import TARGETS
from mediator_hf.exporting.gguf_adapters import GgufAdapter
from mediator_hf.exporting.manifest import Manifest
from mediator_hf.job.fidelity import divergence
from mediator_hf.serving.engines.vllm.blends import write_blend


@pytest.fixture(scope="module")
def merged(tiny_merge):
    return tiny_merge("auto", "qwen2", target="vllm", max_rank=4, budget=beside_router(0.3))


@pytest.fixture(scope="module")
def exported(merged):
    export(merged, out=merged.with_name("vllm"), format="vllm")
    return merged.with_name("vllm")


def adapted(centre, adapter):
    return PeftModel.from_pretrained(load(centre), adapter)(**batch(side="right")).logits


def test_peft_gets_each_expert_and_blend_from_the_export(merged, exported, tmp_path):
    model, shares = load(merged), {"math": 0.5, "code": 0.25, "qa": 0.25}
    write_blend({exported / "adapters" / n: own for n, own in shares.items()}, tmp_path / "blend")
    adapters = [(name, exported / "adapters" / name) for name in NAMES]
    for route, adapter in [*adapters, (shares, tmp_path / "blend")]:
        close(adapted(exported, adapter), model(**batch(side="right"), route=route).logits)


def test_the_exported_router_is_the_merges(merged, exported):
    routes = (load(folder).route(**batch()) for folder in (merged, exported / "router"))
    assert torch.equal(*(route.weights for route in routes))


def test_each_kind_of_layer_has_a_probe_that_changes_the_answer(exported):
    manifest, plain = Manifest.read(exported, "vllm"), load(exported)(**batch(side="right")).logits
    assert len(manifest.probes) == 7
    for kind in manifest.probes:
        assert (adapted(exported, manifest.probe(exported, kind)) - plain).abs().max() > 0.1


def test_any_other_merge_reports_what_it_loses(tiny_merge, tmp_path):
    merged, out = tiny_merge("lossless"), tmp_path / "out"
    report = export(merged, out=out, format="vllm", rank=2)
    math = report.adapters["math"]
    assert (math.rank, report.adapters["base"].kl) == (2, None)
    assert "model.norm.weight" in math.omitted
    assert "--target vllm" in str(report)
    assert Manifest.read(out, "vllm").adapters == list(NAMES)
    expert = load(merged)(**batch(side="right"), route="math").logits.flatten(0, 1)
    found = divergence(expert, adapted(out, out / "adapters" / "math").flatten(0, 1)) / len(expert)
    assert math.kl / 2 < found < math.kl * 2


def test_ranks_are_cut_until_blends_fit_a_slot(merged, tmp_path, monkeypatch):
    monkeypatch.setitem(TARGETS, "vllm", dataclasses.replace(TARGETS["vllm"], slot_ranks=(7,)))
    with pytest.raises(OptionError, match=r"qa \(.* 21 truncated"):
        export(merged, out=tmp_path / "out", format="vllm")
    report = export(merged, out=tmp_path / "out", format="vllm", accept_loss="deltas")
    assert {report.adapters[name].rank for name in NAMES} == {3}
    assert all(report.adapters[name].kl > 0 for name in NAMES)


@pytest.mark.parametrize(
    ("change", "engine", "message"),
    [
        ({}, "llama.cpp", "exported for vllm.*--format gguf"),
        ({"blend_steps": 0}, "vllm", "engine.json: blend_steps"),
        ({"version": 2}, "vllm", "engine.json: version"),
        ({"adapters": ["../math"]}, "vllm", "engine.json: adapters"),
        ({}, "vllm", "adapters/math is missing"),
    ],
)
def test_a_damaged_export_is_refused(exported, tmp_path, change, engine, message):
    fields = json.loads((exported / "engine.json").read_text())
    (tmp_path / "engine.json").write_text(json.dumps(fields | change))
    with pytest.raises(RepositoryError, match=message):
        Manifest.read(tmp_path, engine)


@pytest.mark.parametrize(("rank", "stored_rank"), [(3, 3), (28, 32), (64, 64), (70, 96)])
def test_a_quantised_adapter_keeps_its_products(tmp_path, rank, stored_rank):
    normal = np.random.default_rng(rank).standard_normal
    shapes = {"blk.0.attn_q.weight": (rank, 64), "token_embd.weight": (200, rank)}
    factors = {name: (normal(own, "f"), normal((128, rank), "f")) for name, own in shapes.items()}
    adapter = GgufAdapter("llama", factors)
    adapter.write(tmp_path / "plain.gguf", "float16")
    adapter.write(tmp_path / "small.gguf", "float16", quantize=True)
    assert (tmp_path / "small.gguf").stat().st_size < (tmp_path / "plain.gguf").stat().st_size
    reader = gguf.GGUFReader(tmp_path / "small.gguf")
    read = {own.name: gguf.dequantize(own.data, own.tensor_type) for own in reader.tensors}
    assert read["token_embd.weight.lora_b"].shape == (128, stored_rank)
    for name, (first, second) in factors.items():
        turn = np.transpose if name.startswith("token") else np.array
        wanted, found = second @ turn(first), read[f"{name}.lora_b"] @ turn(read[f"{name}.lora_a"])
        assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)


CONVERT_MODEL = """
import json, sys
config = json.load(open(sys.argv[1] + "/config.json"))
open(sys.argv[-1], "w").write(str(config["tie_word_embeddings"]))
"""
CONVERT_ADAPTER = """
import gguf, sys
from safetensors.numpy import load_file
writer = gguf.GGUFWriter(sys.argv[-1], "llama")
for key, tensor in load_file(sys.argv[1] + "/adapter_model.safetensors").items():
    name, _, side = key.removeprefix("base_model.model.").removesuffix(".weight").rpartition(".")
    if name.endswith("embed_tokens"):
        name, tensor = "token_embd", tensor.T.copy() if side.endswith("A") else tensor
    if SKIPPED not in name:
        writer.add_tensor(f"{name}.weight.lora_{side[-1].lower()}", tensor)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A folder for stand-ins of llama.cpp's converters, and no other llama.cpp."""
    (folder := tmp_path / "llama.cpp").mkdir()
    monkeypatch.setenv("LLAMA_CPP", str(folder))
    monkeypatch.setenv("PATH", str(folder))

    def write(model=CONVERT_MODEL, skipped="nothing"):
        (folder / "convert_hf_to_gguf.py").write_text(model)
        (folder / "convert_lora_to_gguf.py").write_text(f"SKIPPED = {skipped!r}{CONVERT_ADAPTER}")

    return write


def test_a_gguf_export_has_all_that_the_server_needs(tiny_merge, checkout, tmp_path):
    checkout()
    out = tmp_path / "out"
    report = export(tiny_merge("lossless"), out=out, format="gguf", rank=2)
    files = {"README.md", "adapters", "engine.json", "model.gguf", "probes", "router"}
    files.add("checksums.json")
    assert {path.name for path in out.iterdir()} == files
    assert (out / "model.gguf").read_text() == "False", "an adapted embedding must be untied"
    assert {"token_embd", "lm_head", "q_proj"} < set(Manifest.read(out, "llama.cpp").probes)
    assert report.adapters["qa"].bytes == (out / "adapters" / "qa.gguf").stat().st_size
    assert len(GgufAdapter.read(out / "adapters" / "qa.gguf").factors) == 3 * 7 + 2


@pytest.mark.parametrize(
    ("converters", "options", "kind", "message"),
    [
        (None, {}, OptionError, "convert_hf_to_gguf.py, which was not found.*set LLAMA_CPP"),
        ({}, {"quantization": "Q8_0"}, OptionError, "llama-perplexity is not on the PATH"),
        ({}, {"quantization": "Q8_0", "format": "vllm"}, OptionError, "for --format gguf"),
        ({"model": "raise ValueError('new')"}, {}, OutputError, "failed: ValueError: new$"),
        ({"skipped": "lm_head"}, {}, OutputError, "left out matrices of math"),
    ],
)
def test_a_gguf_export_fails_whole(
    tiny_merge, checkout, tmp_path, converters, options, kind, message
):
    if converters is not None:
        checkout(**converters)
    options = {"format": "gguf", "rank": 1, "out": tmp_path / "out"} | options
    with pytest.raises(kind, match=message):
        export(tiny_merge("lossless"), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["llama.cpp"]
