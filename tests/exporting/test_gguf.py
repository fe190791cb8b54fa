"""An export for llama.cpp is checked with stand-ins for its converters."""

import gguf
import numpy as np
import pytest

from mediator_hf import OptionError, OutputError, export
from mediator_hf.exporting.gguf_adapters import GgufAdapter
from mediator_hf.exporting.manifest import Manifest


@pytest.mark.parametrize(("rank", "stored_rank"), [(3, 3), (28, 32), (64, 64), (70, 96)])
def test_a_quantised_adapter_keeps_its_products(tmp_path, rank, stored_rank):
    normal = np.random.default_rng(rank).standard_normal
    shapes = {"blk.0.attn_q.weight": (rank, 64), "token_embd.weight": (200, rank)}
    factors = {
        name: (normal(shape, "f"), normal((128, rank), "f")) for name, shape in shapes.items()
    }
    adapter = GgufAdapter("llama", factors)
    adapter.write(tmp_path / "plain.gguf", "float16")
    adapter.write(tmp_path / "small.gguf", "float16", quantize=True)
    assert (tmp_path / "small.gguf").stat().st_size < (tmp_path / "plain.gguf").stat().st_size
    reader = gguf.GGUFReader(tmp_path / "small.gguf")
    read = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors
    }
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
