"""An export for vLLM is checked with PEFT in the place of that engine."""

import dataclasses
import json

import pytest
import torch
from oracles import NAMES, batch, close, load
from peft import PeftModel

from mediator_hf import OptionError, RepositoryError, export
from mediator_hf.compression.planning.targets import TARGETS
from mediator_hf.exporting.manifest import Manifest
from mediator_hf.job.fidelity import divergence
from mediator_hf.serving.engines.vllm.blends import write_blend


@pytest.fixture(scope="module")
def merged(merged_for_vllm):
    return merged_for_vllm


@pytest.fixture(scope="module")
def exported(merged, shared_folder):
    def build(place):
        export(merged, out=place / "export", format="vllm")

    return shared_folder("an exact export for vLLM", build) / "export"


def adapted(centre, adapter):
    return PeftModel.from_pretrained(load(centre), adapter)(**batch(side="right")).logits


def test_peft_gets_each_expert_and_blend_from_the_export(merged, exported, tmp_path):
    model, shares = load(merged), {"math": 0.5, "code": 0.25, "qa": 0.25}
    write_blend(
        {exported / "adapters" / n: share for n, share in shares.items()}, tmp_path / "blend"
    )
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


@pytest.mark.usefixtures("whole_text")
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
    # One rank less costs these tiny experts about as much as an export tolerates.
    monkeypatch.setattr("mediator_hf.exporting.adapter_loss.TOLERATED", 0.0005)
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
