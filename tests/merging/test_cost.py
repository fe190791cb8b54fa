"""The work that a merge saves: on adapters that fit, on short fine-tunes, and by caching."""

from collections import Counter

import pytest
import torch
from oracles import QUICK, close, ids, load, slow
from peft import LoraConfig, PeftModel, get_peft_model
from routers import beside_router
from transformers import LlamaConfig

from mediator_hf import add, devices, dry_run, merge
from mediator_hf.checkpoints.weights.aligned import AlignedCheckpoint, Alignment
from mediator_hf.compression.calibration.effort import Effort
from mediator_hf.compression.expert import ExpertCompressor
from mediator_hf.job import batches
from mediator_hf.options import load_options


@pytest.fixture(scope="module")
def adapters(tiny_pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, rank) in enumerate({"math": 1, "code": 2}.items()):
        torch.manual_seed(seed)
        config = LoraConfig(r=rank, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        get_peft_model(load(tiny_pool("llama", layers=2).base), config).save_pretrained(
            folder / name
        )
    return {name: str(folder / name) for name in ("math", "code")}


@pytest.fixture
def priced(monkeypatch):
    """The experts that have been calibrated and priced."""
    names, candidates = set(), ExpertCompressor.candidates

    def recorded(expert, limits):
        names.add(expert.name)
        return candidates(expert, limits)

    monkeypatch.setattr(ExpertCompressor, "candidates", recorded)
    return names


def kept(report):
    return [note.experts[0] for note in report.find("kept_adapter")]


@pytest.mark.parametrize("target", [None, slow("llama.cpp")])
def test_adapters_that_fit_are_stored_as_they_are(tiny_pool, adapters, priced, tmp_path, target):
    pool, prompt = tiny_pool("llama", layers=2), ids("12 + 34 =")
    prompts = {name: pool.prompts[name][:8] for name in adapters}
    options = {
        "base": pool.base,
        "prompts": prompts,
        "budget": beside_router(0.1, layers=2),
        **QUICK,
    }
    report = merge(experts=adapters, **options, target=target, out=tmp_path / "out")
    assert kept(report) == ["math", "code"] and not priced
    assert "neither calibrated nor compressed" in str(report)
    model = load(tmp_path / "out")
    for name, folder in adapters.items():
        expected = PeftModel.from_pretrained(load(pool.base), folder)(prompt).logits
        close(model(prompt, route=name).logits, expected)


def test_adapters_that_fit_are_never_built_in_full(
    tiny_pool, adapters, tmp_path, monkeypatch, no_self_check
):
    read, owners = Alignment.read, set()
    monkeypatch.setattr(Alignment, "read", lambda *given: owners.add(given[1]) or read(*given))
    report = merge(
        base=tiny_pool("llama", layers=2).base, experts=adapters, budget=1, out=tmp_path / "out"
    )
    assert sorted(kept(report)) == sorted(adapters) and owners == {"base"}


def test_only_what_does_not_fit_is_compressed(tiny_pool, adapters, priced, tmp_path):
    pool = tiny_pool("llama", layers=2)
    experts = {"math": adapters["math"], "qa": pool.experts["qa"]}
    report = merge(base=pool.base, experts=experts, centre="base", budget=0.1, out=tmp_path / "a")
    assert kept(report) == ["math"] and priced == {"qa"} and report.size <= 1.1
    grown = {"expert": "code", "source": adapters["code"], "base": pool.base}
    assert kept(add(tmp_path / "a", **grown, budget=0.1, out=tmp_path / "b")) == ["math", "code"]
    assert kept(add(tmp_path / "a", **grown, budget=0.01, out=tmp_path / "c")) == ["math"]
    assert priced == {"qa", "code"}


def test_an_adapter_is_kept_beside_several_full_fine_tunes(tiny_pool, adapters, tmp_path):
    pool, prompt = tiny_pool("llama", layers=2), ids("12 + 34 =")
    experts = pool.experts | {"small": adapters["math"]}
    assert kept(merge(base=pool.base, experts=experts, budget=0.1, out=tmp_path)) == ["small"]
    expected = PeftModel.from_pretrained(load(pool.base), adapters["math"])(prompt).logits
    close(load(tmp_path)(prompt, route="small").logits, expected)


def test_the_size_expected_for_a_fidelity_counts_adapters_as_they_are(
    tiny_pool, adapters, tmp_path
):
    pool = tiny_pool("llama", layers=2)
    prompts = {name: pool.prompts[name][:8] for name in adapters}
    options = {"base": pool.base, "experts": adapters, "prompts": prompts, "router": "centre"}
    expected = dry_run(**options, fidelity=99)
    size = merge(**options, fidelity=99, out=tmp_path).size
    assert expected.output_bytes / expected.model_bytes == pytest.approx(size, abs=0.1)


@pytest.mark.parametrize("recipe", ["auto", "lossless"])
def test_an_adapter_of_another_expert_is_expected_to_cost_what_a_full_one_does(
    tiny_pool, adapters, recipe
):
    pool = tiny_pool("llama", layers=2)
    options = {"base": pool.base, "recipe": recipe, "prompts": pool.prompts}
    full = dry_run(**options, experts=pool.experts)
    experts = pool.experts | {"math": adapters["math"]}
    on_base = dry_run(**options, experts=experts)
    on_qa = dry_run(**options, experts=experts, adapter_base={"math": "qa"})
    assert (on_qa.disk_bytes, on_qa.output_bytes) == (full.disk_bytes, full.output_bytes)
    assert on_base.disk_bytes < full.disk_bytes


def test_an_adapter_stays_whole_in_a_narrower_dtype_and_when_replaced(
    tiny_pool, adapters, priced, tmp_path
):
    base, source = tiny_pool("llama", layers=2).base, adapters["math"]
    report = merge(base=base, experts={"math": source}, dtype="bfloat16", out=tmp_path / "a")
    assert kept(report) == ["math"] and not report.base.bytes
    recipe = tmp_path / "a" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("budget: 0.15", "budget: 0.001"))
    add(tmp_path / "a", expert="math", source=source, base=base, replace=True, out=tmp_path / "b")
    assert not priced


def test_writing_responses_reads_the_expert_once_if_memory_is_free(
    tiny_pool, tmp_path, monkeypatch, no_self_check
):
    pool, reads, read = tiny_pool("llama", layers=2), Counter(), AlignedCheckpoint.read
    name, counts = "model.layers.0.mlp.up_proj.weight", []
    monkeypatch.setattr(
        AlignedCheckpoint,
        "read",
        lambda model, key: reads.update([(model.name, key)]) or read(model, key),
    )
    options = {"base": pool.base, "experts": {"math": pool.experts["math"]}, "centre": "base"}
    options |= {
        "prompts": {"math": pool.prompts["math"][:8]},
        "budget": beside_router(0.1, layers=2),
        **QUICK,
    }
    for free in (10**10, 0):
        monkeypatch.setattr(devices, "free_memory", lambda device, free=free: free)
        merge(**options, out=tmp_path / str(free))
        counts.append(reads.pop(("math", name)))
    assert counts[0] < 16 and counts[1] >= counts[0] + batches.WRITTEN_TOKENS - 1
    for path in (tmp_path / "0").iterdir():
        assert path.read_bytes() == (tmp_path / str(10**10) / path.name).read_bytes()


def test_calibration_grows_with_the_distance_and_shrinks_with_the_model():
    options = load_options(experts={"a": "a"})
    small, large = LlamaConfig(hidden_size=576, num_attention_heads=9), LlamaConfig()
    assert Effort.of(options, small, 135e6, 0.003).tokens == 768
    assert Effort.of(options, small, 135e6, 0.086).tokens == 23_040
    assert Effort.of(options, large, 7e9, 0.086).tokens == 2560
    given = load_options(experts={"a": "a"}, calibration_tokens=500)
    assert {Effort.of(given, small, 135e6, moved).tokens for moved in (0.003, 0.086)} == {500}


def test_quick_float32_products_keep_their_precision_and_the_setting_is_put_back():
    first, second = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with devices.quick_float32():
        close(first @ second, (first.double() @ second.double()).float(), 2e-4)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
