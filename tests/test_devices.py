"""A GPU gives the CPU's results. Without one, those tests skip."""

import pytest
import tiny
import torch
from oracles import GREEDY, MIXED, batch, close, load, with_random_deltas

from mediator_hf import inspect

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def step_logits(model, route):
    inputs = {name: value.to(model.device) for name, value in batch().items()}
    scored = {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, route=route, **GREEDY, **scored).logits).cpu()


@pytest.mark.parametrize(
    ("encoding", "device"),
    [
        ("factors", "cpu"),
        *(pytest.param(e, "cuda", marks=needs_gpu) for e in ("whole", "sparse", "int4", "factors")),
    ],
)
def test_a_device_gives_the_reference_results(tiny_merge, tmp_path, encoding, device):
    folder = tiny_merge("lossless", "gpt2")
    if encoding != "whole":
        folder, _ = with_random_deltas(folder, tmp_path / "copy", encoding, tiny.base_model("gpt2"))
    expected = [step_logits(load(folder, fast_kernels=False), r) for r in ("math", MIXED, None)]
    for on_host in (False, True):
        # On a CPU the packed kernel rounds to bfloat16.
        options = {"deltas_on_host": on_host, "fast_kernels": device != "cpu"}
        for model in (
            load(folder, **options).to(device),
            load(folder, device_map=device, **options),
        ):
            close([step_logits(model, route) for route in ("math", MIXED, None)], expected, 2e-3)
            places = {buffer.device.type for buffer in model.experts.buffers()}
            assert places == {"cpu" if on_host else device}


def test_deltas_on_host_stay_when_the_model_moves(tiny_merge):
    for on_host, place in ((True, "cpu"), (False, "meta")):
        model = load(tiny_merge("paper"), deltas_on_host=on_host).to("meta")
        assert model.device.type == "meta"
        assert {buffer.device.type for buffer in model.experts.buffers()} == {place}


@needs_gpu
@pytest.mark.parametrize("recipe", ["paper", "lossless"])
def test_merging_on_a_gpu_writes_the_same_model(tiny_merge, recipe):
    on_gpu, on_cpu = load(tiny_merge(recipe, device="cuda")), load(tiny_merge(recipe))
    close(on_gpu(**batch(), route=MIXED).logits, on_cpu(**batch(), route=MIXED).logits, 2e-3)
    assert on_gpu.route(**batch()).leaders == on_cpu.route(**batch()).leaders


@needs_gpu
def test_auto_on_a_gpu_keeps_as_much(tiny_merge):
    options = {"budget": 0.5, "calibration_tokens": 512}
    folders = tiny_merge("auto", device="cuda", **options), tiny_merge("auto", **options)
    on_gpu, on_cpu = ([own.fidelity for own in inspect(folder).experts] for folder in folders)
    assert on_gpu == pytest.approx(on_cpu, abs=2)
    expected = step_logits(load(folders[0], fast_kernels=False), MIXED)
    close(step_logits(load(folders[0], device_map="cuda"), MIXED), expected, 2e-3)
