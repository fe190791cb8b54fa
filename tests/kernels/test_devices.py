"""A whole model gives the CPU's results on a GPU. `make test-gpu` runs these tests on one."""

import pytest
import torch
from oracles import GREEDY, MIXED, batch, close, load
from packed_merges import PACKED

from mediator_hf import inspect
from mediator_hf.kernels import gpu
from mediator_hf.serving.engines.quantization import METHODS, quantization_config

ENCODINGS = [*PACKED, "whole"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def step_logits(model, route):
    """Return the logits of three steps, whose tokens are forced so that no rounding alters them."""
    inputs = batch()["input_ids"][:, -8:].to(model.device)
    forced = {"prefix_allowed_tokens_fn": lambda row, tokens: [7], "max_new_tokens": 3}
    scored = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(inputs, route=route, **(GREEDY | forced), **scored)
    return torch.stack(output.logits).float().cpu()


def assert_near(model, reference, routes=("math", MIXED, None), share=0.02):
    """Assert that the logits agree to within a share of what the deltas change."""
    effect = (step_logits(reference, "math") - step_logits(reference, "base")).norm()
    for route in routes:
        assert (step_logits(model, route) - step_logits(reference, route)).norm() < share * effect


@pytest.mark.parametrize(
    ("encoding", "family", "device"),
    [
        ("factors", "llama", "cpu"),
        *(
            pytest.param(encoding, family, "cuda", marks=needs_gpu)
            for encoding in (*ENCODINGS, "auto")
            for family in ("llama", "gpt2", "mixtral")
        ),
    ],
)
def test_a_device_gives_the_reference_results(encoded, encoding, family, device):
    folder = encoded(encoding, family)
    reference = load(folder, fast_kernels=False)
    for on_host in (False, True):
        for model in (
            load(folder, deltas_on_host=on_host).to(device),
            load(folder, device_map=device, deltas_on_host=on_host),
        ):
            assert_near(model, reference)
            places = {buffer.device.type for buffer in model.experts.buffers()}
            assert places == {"cpu" if on_host else device}
    assert not gpu.failed, "every launch of a Triton kernel must have worked"


@needs_gpu
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_shipped_code_alone_on_a_gpu(encoded, encoding, monkeypatch):
    monkeypatch.setenv("MEDIATOR_KERNELS", "0")
    folder = encoded(encoding, "llama")
    assert_near(load(folder, device_map="cuda"), load(folder, fast_kernels=False))


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_centre_on_a_gpu(encoded, method):
    folder, options = encoded("int4", "llama"), {"dtype": "bfloat16", "device_map": "cuda"}
    model = load(folder, quantization_config=quantization_config(method, "cuda"), **options)
    assert_near(model, load(folder, **options), ["math"], share=0.5)


@needs_gpu
def test_deltas_on_host_never_reach_the_gpu_at_load(tiny_merge):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = load(tiny_merge("lossless"), device_map="cuda", deltas_on_host=True)
    centre = sum(parameter.nbytes for parameter in model.parameters())
    # The deltas are three times the centre, and transformers reserves its size once more.
    assert torch.cuda.max_memory_allocated() - before < 2.5 * centre


@needs_gpu
@pytest.mark.parametrize("recipe", ["paper", "lossless"])
def test_merging_on_a_gpu_writes_the_same_model(tiny_merge, recipe):
    on_gpu, on_cpu = (load(tiny_merge(recipe, device=device)) for device in ("cuda", "cpu"))
    close(on_gpu(**batch(), route=MIXED).logits, on_cpu(**batch(), route=MIXED).logits, 2e-3)
    assert on_gpu.route(**batch()).leaders == on_cpu.route(**batch()).leaders


@needs_gpu
def test_auto_on_a_gpu_keeps_as_much(tiny_merge):
    options = {"budget": 0.5, "calibration_tokens": 512}
    folders = [tiny_merge("auto", device=device, **options) for device in ("cuda", "cpu")]
    on_gpu, on_cpu = ([expert.fidelity for expert in inspect(folder).experts] for folder in folders)
    assert on_gpu == pytest.approx(on_cpu, abs=2)
    assert_near(load(folders[0], device_map="cuda"), load(folders[0], fast_kernels=False))
