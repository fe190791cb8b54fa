"""A whole model gives the CPU's results on a GPU. `make test-gpu` runs these tests on one."""

import os

import pytest
import torch
from oracles import GREEDY, MIXED, batch, close, load
from packed_merges import PACKED

from mediator_hf import inspect
from mediator_hf.kernels import cpu, gpu
from mediator_hf.runtime import deltas, products
from mediator_hf.runtime.deltas import Delta
from mediator_hf.serving.engines.quantization import METHODS, quantization_config

ENCODINGS = [*PACKED, "whole"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# With TRITON_INTERPRET=1 the GPU's code runs on a CPU.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs CUDA or TRITON_INTERPRET=1"
)
KERNEL_DEVICE = "cpu" if INTERPRETED else "cuda"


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


@needs_gpu
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_shipped_code_alone_on_a_gpu(encoded, encoding, monkeypatch):
    monkeypatch.setenv("MEDIATOR_KERNELS", "0")
    folder = encoded(encoding, "llama")
    assert_near(load(folder, device_map="cuda"), load(folder, fast_kernels=False))


@needs_triton
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_no_decoding_step_unpacks_a_layers_delta(encoded, encoding, family, monkeypatch):
    folder = encoded(encoding, family)
    monkeypatch.setattr(cpu, "kernel", lambda: None)
    monkeypatch.setattr(products, "int4_matrix_works", lambda: False)
    model = load(folder, device_map=KERNEL_DEVICE)
    assert_near(model, load(folder, fast_kernels=False), [MIXED])
    unpack_planes, delta_class = deltas.unpack_planes, Delta.encodings[encoding]
    look_up, unpacked = delta_class.lookup, []

    def watched_unpack(packed, *sizes):
        unpacked.append(packed.shape)
        return unpack_planes(packed, *sizes)

    def unwatched_lookup(*arguments):
        """An embedding has to unpack what the new tokens' rows are made of."""
        before = len(unpacked)
        rows = look_up(*arguments)
        del unpacked[before:]
        return rows

    def watch_from_now(tokens, scores):
        monkeypatch.setattr(deltas, "unpack_planes", watched_unpack)
        monkeypatch.setattr(delta_class, "lookup", unwatched_lookup)
        return scores

    inputs = batch()["input_ids"][:, -2:].to(KERNEL_DEVICE)
    lengths = {"min_new_tokens": 2, "max_new_tokens": 2}
    model.generate(inputs, route=MIXED, logits_processor=[watch_from_now], **lengths)
    assert unpacked == []
    assert gpu.triton is not None, "Triton must be installed, and every launch must have worked"


@pytest.mark.parametrize(("encoding", "family"), [("grid", "gpt2"), ("int4", "llama")])
def test_generation_goes_on_when_triton_cannot_launch(encoded, monkeypatch, encoding, family):
    launches = []

    class Unbuildable:
        def __getitem__(self, grid):
            launches.append(grid)
            raise RuntimeError("Failed to find C compiler.")

    options = {"route": MIXED, "max_new_tokens": 2, "return_dict_in_generate": True}
    options |= batch() | {"output_logits": True}
    folder = encoded(encoding, family)
    expected = load(folder, fast_kernels=False).generate(**options).logits
    # As on a GPU, the CPU's kernel is out of the question and Triton is installed.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(cpu, "kernel_takes", lambda x: False)
    monkeypatch.setattr(gpu, "triton", object())
    monkeypatch.setattr(gpu, "multiply", Unbuildable(), raising=False)
    found = load(folder).generate(**options).logits
    assert len(launches) == 1
    # Without a kernel, a CPU multiplies by packed codes in bfloat16.
    close(found[0], expected[0], 0.1)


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
