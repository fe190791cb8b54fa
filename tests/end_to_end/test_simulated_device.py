"""Merges and merged models give the CPU's results on a device that is as strict as a real one."""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import simulated_device
import tiny
import torch
from oracles import GREEDY, MIXED, batch, close, load, packed_row, slow, with_random_deltas
from packed_merges import PACKED
from routers import beside_router
from saved_inputs import save_adapter
from simulated_device import NAME, DeviceTensor, Refused, calls
from torch.nn.attention import SDPBackend, sdpa_kernel

import mediator_hf.baselines.registration  # noqa: F401
from mediator_hf import add, devices, dry_run, inspect, merge, refit, tune
from mediator_hf.baselines import training
from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model import streaming
from mediator_hf.compression.calibration import moments, sensitivity
from mediator_hf.job import batches, context, distributed, work
from mediator_hf.kernels import gpu
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.runtime import route_passes, routed_layers

ENCODINGS = [*PACKED, "whole"]
FAMILIES = ("llama", "gpt2", "mixtral")


def in_worker(check, arguments, like):
    simulated_device.install()
    DeviceTensor.is_cuda, gpu.triton = like == "cuda", None
    # These take any subclass of Tensor for a quantiser's.
    routed_layers.type = route_passes.type = simulated_device.real_type
    # The CPU gets the device's float32 and attention, since a last digit can change a plan.
    with (
        patch.object(torch.cpu, "get_capabilities", dict, create=True),
        patch.object(streaming, "meta_model", lambda config, **_: meta_model(config)),
        sdpa_kernel(SDPBackend.MATH),
        tempfile.TemporaryDirectory() as folder,
        torch.no_grad(),
    ):
        check(Path(folder), *arguments)


@pytest.fixture(scope="module")
def simulate():
    """simulate(check, *arguments) calls check(folder, *arguments) where the device exists."""
    # A fork saves importing torch again, but is safe only with one thread and no real accelerator.
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    start = multiprocessing.get_context("fork" if can_fork else "spawn")
    with ProcessPoolExecutor(1, start, torch.set_num_threads, (1,)) as worker:
        yield lambda check, *arguments, like="mps": worker.submit(
            in_worker, check, arguments, like
        ).result()


def answered(name):
    return [{"prompt": text, "response": text[:8]} for text in tiny.prompts(name, 12)]


def small_merge(folder, family="llama", recipe="auto", **options):
    """Return the options of a merge of two fine-tunes with one layer."""
    base, names = tiny.base_model(family, num_hidden_layers=1), ("math", "code")
    usual = {"calibration_tokens": 64, "steps": 1, "budget": 0.6, "routed_layers": [0]}
    given = {key: value for key, value in usual.items() if recipe in READ_BY[key]}
    given |= {"recipe": recipe, "prompts": {name: answered(name) for name in names}}
    experts = {name: tiny.save(tiny.fine_tuned(base, name), folder / name) for name in names}
    return given | {"base": tiny.save(base, folder / "base"), "experts": experts} | options


def outputs(model):
    """Return the logits of each expert and of the router's choice, and its probabilities."""
    inputs = {key: value.to(model.device) for key, value in batch(side="right").items()}
    routed = hasattr(model.config, "expert_names") and hasattr(model, "route")
    requests = [{"route": name} for name in model.config.expert_names] if routed else []
    if not routed or model.router is not None:
        requests.append({})
    found = [model(**inputs, **request).logits.cpu() for request in requests]
    if routed and model.router is not None:
        found.append(model.route(**inputs).probabilities)
    return found


def assert_same_on_both(folder, write, *arguments, **options):
    write(*arguments, **options, out=folder / "cpu", device="cpu")
    calls.clear()
    write(*arguments, **options, out=folder / NAME)
    assert calls.total() > 20, "the default device must be the accelerator"
    expected = outputs(load(folder / "cpu", dtype=torch.float32))
    close(outputs(load(folder / NAME, dtype=torch.float32).to(NAME)), expected, 1e-3)
    on_cpu, on_device = inspect(folder / "cpu"), inspect(folder / NAME)
    # The self-check turns its errors into warnings.
    assert [note.kind for note in on_device.details] == [note.kind for note in on_cpu.details]
    for expert, reference in zip(on_device.experts, on_cpu.experts, strict=True):
        assert expert.fidelity == pytest.approx(reference.fidelity, abs=0.1)


def check_refusals(folder):
    here, host = torch.eye(2, device=NAME), torch.eye(2)
    for refused in (
        lambda: here + host,
        lambda: host @ here,
        lambda: torch.cat([here, host]),
        lambda: torch.tensor(1.0).add_(here.sum()),
        lambda: host[here.long()],
        lambda: here.index_select(0, torch.tensor([0])),
        lambda: here.numpy(),
        lambda: here.double(),
        lambda: torch.randn(2, device=NAME, generator=torch.Generator()),
        lambda: torch.linalg.eigh(here),
        lambda: torch.linalg.svd(here),
        lambda: here.to_sparse_csr(),
    ):
        for inferring in (False, True):
            with pytest.raises(Refused), torch.inference_mode(inferring):
                refused()
    assert (here * torch.tensor(2.0))[torch.tensor([1])].tolist() == [[0, 2]]
    assert host.copy_(here + 1).tolist() == [[2, 1], [1, 2]]


def test_the_device_refuses_what_a_real_one_would(simulate):
    simulate(check_refusals)


def check_without_for_linalg(folder):
    with patch.object(sensitivity, "for_linalg", torch.Tensor.float):
        merge(**small_merge(folder), out=folder / "out")


@pytest.mark.slow
def test_a_merge_fails_if_it_factorises_on_the_device(simulate):
    with pytest.raises(Refused, match=r"mps lacks .*eigh"):
        simulate(check_without_for_linalg)


def check_merge(folder, family, recipe, options):
    assert_same_on_both(folder, merge, **small_merge(folder, family, recipe, **options))


@pytest.mark.parametrize(
    ("recipe", "family", "like"),
    [
        ("auto", "llama", "mps"),
        *(slow(recipe, "llama", "mps") for recipe in RECIPES if recipe != "auto"),
        *(
            slow(recipe, family, "mps")
            for recipe in ("auto", "paper", "lossless", "bitdelta")
            for family in FAMILIES[1:]
            # It refuses stacked experts.
            if (recipe, family) != ("bitdelta", "mixtral")
        ),
        slow("twin", "llama", "cuda"),
    ],
)
def test_a_recipe(simulate, recipe, family, like):
    simulate(check_merge, family, recipe, {}, like=like)


VARIANTS = {
    "no responses": {"prompts": {name: tiny.prompts(name, 12) for name in ("math", "code")}},
    "no prompts": {"prompts": {}},
    "descriptions": {"prompts": {}, "describe": {"math": "sums", "code": "brackets"}},
    "fidelity": {"fidelity": 90},
    "vllm": {"target": "vllm"},
    "llama.cpp": {"target": "llama.cpp"},
    "bfloat16": {"dtype": "bfloat16", "budget": 1.0},
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_option_of_auto(simulate, variant):
    simulate(check_merge, "llama", "auto", VARIANTS[variant])


@pytest.mark.slow
def test_a_sentence_encoder(simulate, tiny_encoder):
    simulate(check_merge, "llama", "auto", {"router": tiny_encoder, "budget": beside_router(0.8)})


def check_early_stop(folder, recipe):
    with patch.multiple(training, STEPS=2, STEPS_BETWEEN_CHECKS=1):
        check_merge(folder, "llama", recipe, {"steps": None})


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["btx", "wemoe"])
def test_training_that_stops_early(simulate, recipe):
    simulate(check_early_stop, recipe)


def check_long_text(folder):
    """Make sums wait on disk and leave wide moments unformed, as in a large model."""
    given = small_merge(folder, calibration_tokens=256, centre="base")
    sparse = load(given["base"])
    for parameter in sparse.parameters():
        parameter.view(-1)[::37] += 0.3
    given["experts"]["code"] = tiny.save(sparse, folder / "sparse")
    with patch.object(batches, "BATCH_TOKENS", 80), patch.object(moments, "WIDEST_FORMED", 64):
        assert_same_on_both(folder, merge, **given)
    assert "sparse:" in (folder / NAME / "config.json").read_text()


@pytest.mark.slow
def test_several_batches_and_a_sparse_delta(simulate):
    simulate(check_long_text)


def check_autocast(folder, family, recipe):
    def is_native(device):
        return device.type == NAME

    given = small_merge(folder, family, recipe, **VARIANTS["no responses"])
    with (
        patch.multiple(devices, has_native_bfloat16=is_native, SMALLEST_IN_BFLOAT16=0),
        patch.object(context, "has_native_bfloat16", is_native),
        patch.object(batches, "WRITTEN_TOKENS", 8),
    ):
        reports = [merge(**given, out=folder / name, device=name) for name in ("cpu", NAME)]
    on_cpu, on_device = ([expert.fidelity for expert in report.experts] for report in reports)
    assert on_device == pytest.approx(on_cpu, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"), [*(("auto", family) for family in FAMILIES), ("bitdelta", "llama")]
)
def test_products_in_bfloat16_keep_as_much(simulate, recipe, family):
    simulate(check_autocast, family, recipe, like="cuda")


def check_adapters(folder, recipe, options):
    given = small_merge(folder, recipe=recipe, **options)
    base = load(given["base"])
    save_adapter(base, folder / "adapter", r=16, target_modules="all-linear")
    given["experts"]["code"] = folder / "adapter"
    assert_same_on_both(folder, merge, **given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [("auto", {}), ("auto", {"target": "vllm", "max_rank": 8}), ("lossless", {}), ("lora", {})],
)
def test_an_adapter_beside_a_fine_tune(simulate, recipe, options):
    simulate(check_adapters, recipe, options)


def check_dry_run(folder):
    with patch.object(work, "PROBE_WIDTH", 16):
        estimate = dry_run(**small_merge(folder))
    assert estimate.device == NAME
    assert estimate.seconds > 0


@pytest.mark.slow
def test_a_dry_run(simulate):
    simulate(check_dry_run)


def check_changes(folder, family, recipe):
    given, first = small_merge(folder, family, recipe), folder / "first"
    merge(**given, out=first, device="cpu")
    source = tiny.save(tiny.fine_tuned(load(given["base"]), "qa"), folder / "qa")
    new = {"expert": "qa", "source": source, "base": given["base"], "prompts": answered("qa")}
    if recipe == "auto":
        assert_same_on_both(folder / "added", add, first, **new, calibration_tokens=64)
    prompts = {"math": answered("math"), "code": answered("chat")}
    assert_same_on_both(folder / "refitted", refit, first, prompts=prompts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "family"), [*(("auto", family) for family in FAMILIES), ("paper", "llama")]
)
def test_add_and_refit(simulate, recipe, family):
    simulate(check_changes, family, recipe)


def check_tuning(folder):
    merge(**small_merge(folder), out=folder / "first", device="cpu")
    rows = [{"prompt": t, "response": "12", "answer": "12"} for t in tiny.prompts("qa", 20)]
    options = {"tasks": {"math": rows}, "steps": 2, "max_new_tokens": 10}
    assert_same_on_both(folder, tune, folder / "first", **options)


@pytest.mark.slow
def test_tune(simulate):
    simulate(check_tuning)


def check_full_device(folder):
    given, first = small_merge(folder, recipe="lossless"), folder / "first"
    calls.clear()
    with patch.object(distributed, "free_memory", lambda device: 1000):
        merge(**given, out=first)
        refit(first, prompts={"code": answered("chat")}, out=folder / "second")
    assert not calls[torch.ops.aten.mm.default]


@pytest.mark.slow
def test_a_device_without_room_is_passed_over(simulate):
    simulate(check_full_device)


def check_running(folder, merged):
    def results(model):
        def moved(inputs):
            return {key: value.to(model.device) for key, value in inputs.items()}

        steps = GREEDY | {"max_new_tokens": 2, "output_logits": True}
        steps |= {"return_dict_in_generate": True, **moved(batch())}
        found = [model(**moved(packed_row()), route=MIXED).logits, model.route(**batch()).weights]
        for options in ({}, {"route": "math"}, {"route": MIXED, "num_beams": 2}):
            found += model.generate(**steps, **options).logits
        return [tensor.cpu() for tensor in found]

    expected = results(load(merged, fast_kernels=False))
    for on_host in (False, True):
        close(results(load(merged, deltas_on_host=on_host).to(NAME)), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_merged_model_runs(simulate, tiny_merge, tmp_path, encoding, family):
    merged = tiny_merge("lossless", family)
    if encoding != "whole":
        merged = with_random_deltas(merged, tmp_path / "copy", encoding, tiny.base_model(family))[0]
    simulate(check_running, merged)
