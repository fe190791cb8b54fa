"""A GPU gives the CPU's results. Without one, those tests skip; `make test-gpu` runs them."""

import os
import weakref

import pytest
import tiny
import torch
from mediator_hf.runtime.gpu_kernel import triton
from oracles import GREEDY, MIXED, batch, close, load, random_delta, slow, with_random_deltas
from torch.utils._python_dispatch import TorchDispatchMode

from mediator_hf import OptionError, inspect
from mediator_hf.runtime import cpu_kernel, deltas, gpu_kernel, loading, routed_linear
from mediator_hf.runtime.deltas import Delta
from mediator_hf.serving.engines.quantization import METHODS, quantization_config

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# With TRITON_INTERPRET=1 the GPU's code runs on a CPU.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs CUDA or TRITON_INTERPRET=1"
)
KERNEL_DEVICE = "cpu" if INTERPRETED else "cuda"


def step_logits(model, route):
    """Of a prompt's last token and of two more, which no rounding can change."""
    inputs = batch()["input_ids"][:, -8:].to(model.device)
    forced = {"prefix_allowed_tokens_fn": lambda row, tokens: [7], "max_new_tokens": 3}
    scored = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(inputs, route=route, **(GREEDY | forced), **scored)
    return torch.stack(output.logits).float().cpu()


def assert_near(model, reference, routes=("math", MIXED, None), share=0.02):
    """Within a share of what the deltas change."""
    effect = (step_logits(reference, "math") - step_logits(reference, "base")).norm()
    for route in routes:
        assert (step_logits(model, route) - step_logits(reference, route)).norm() < share * effect


@pytest.fixture
def encoded(tiny_merge, tmp_path):
    def folder(encoding, family="gpt2"):
        if encoding == "auto":
            return tiny_merge("auto", family)
        source = tiny_merge("lossless", family)
        if encoding == "whole":
            return source
        return with_random_deltas(source, tmp_path / "copy", encoding, tiny.base_model(family))[0]

    return folder


@pytest.mark.parametrize(
    ("encoding", "family", "device"),
    [
        ("factors", "gpt2", "cpu"),
        *(
            pytest.param(encoding, family, "cuda", marks=needs_gpu)
            for encoding in (*Delta.encodings, "auto")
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


@needs_triton
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("encoding", Delta.encodings)
def test_no_decoding_step_unpacks_a_delta(encoded, encoding, family, monkeypatch):
    folder = encoded(encoding, family)
    monkeypatch.setattr(cpu_kernel, "kernel", lambda: None)
    monkeypatch.setattr(deltas, "int4_matrix_works", lambda: False)
    assert triton is not None
    model = load(folder, device_map=KERNEL_DEVICE)
    assert_near(model, load(folder, fast_kernels=False), [MIXED])
    unpacked, rows = [], 3

    def watched(unpack):
        return lambda packed, *sizes: (
            unpacked.append(packed.shape[:-1].numel()) or unpack(packed, *sizes)
        )

    def watch_from_now(tokens, scores):
        for name in ("unpack_planes", "unshifted_planes"):
            monkeypatch.setattr(deltas, name, watched(getattr(deltas, name)))
        return scores

    inputs = batch()["input_ids"][:, -2:].to(KERNEL_DEVICE)
    lengths = {"min_new_tokens": 2, "max_new_tokens": 2}
    model.generate(inputs, route=MIXED, logits_processor=[watch_from_now], **lengths)
    # An embedding's grid gives up the rows of the new tokens, and nothing else is unpacked.
    assert max(unpacked, default=0) <= rows


@needs_triton
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("encoding", "rank"), [("grid", 0), ("grid", 1), ("grid", 3), ("int4", 45)]
)
@pytest.mark.parametrize(("shape", "tokens"), [((33, 259), 1), ((160, 7), 19)])
def test_the_gpu_kernel(encoding, rank, shape, tokens, transposed):
    spec, stored, dense = random_delta(encoding, shape, rank=rank)
    delta = Delta.from_spec(spec, torch.Size(shape), **stored).to(KERNEL_DEVICE)
    matrix = dense if transposed else dense.T
    x = torch.randn(tokens, len(matrix), generator=torch.Generator().manual_seed(0))
    product, nbytes = delta.decoding_product(transposed, x.to(KERNEL_DEVICE))
    assert nbytes == delta.nbytes
    # A GPU multiplies in TF32.
    error = (product(x.to(KERNEL_DEVICE)).cpu() - x @ matrix).norm() / (x @ matrix).norm()
    assert error < (1e-5 if INTERPRETED else 5e-3)


@pytest.mark.parametrize(("encoding", "family"), [("grid", "gpt2"), ("int4", "llama")])
def test_generation_goes_on_when_triton_cannot_launch(encoded, monkeypatch, encoding, family):
    launches = []

    class Unbuildable:
        def __getitem__(self, grid):
            launches.append(grid)
            raise RuntimeError("Failed to find C compiler.")

    options = {"route": MIXED, "max_new_tokens": 3, "return_dict_in_generate": True}
    options |= batch() | {"output_logits": True}
    folder = encoded(encoding, family)
    expected = load(folder, fast_kernels=False).generate(**options).logits
    # As on a GPU, the CPU's kernel is out of the question and Triton is installed.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(routed_linear, "kernel_takes", lambda x: False)
    monkeypatch.setattr(gpu_kernel, "triton", object())
    monkeypatch.setattr(gpu_kernel, "multiply", Unbuildable(), raising=False)
    found = load(folder).generate(**options).logits
    assert len(launches) == 1
    # Without a kernel, a CPU multiplies by packed codes in bfloat16.
    torch.testing.assert_close(found[0], expected[0], atol=0.1, rtol=0.1)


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


@pytest.mark.parametrize("on_host", [False, True])
def test_each_delta_is_sent_to_its_layers_device(tiny_merge, on_host, monkeypatch):
    layers = {
        f"backbone.model.layers.{n}": own for n, own in enumerate(("cuda:1", "disk", "cuda:2"))
    }
    sent, device_of = {}, loading.Load.device_of

    def pretend(self, key, model):
        self.device_map = {"": "cuda:0", **layers}
        sent[key] = device_of(self, key, model)
        return "cpu"

    monkeypatch.setattr(loading.Load, "device_of", pretend)
    config = load(tiny_merge("lossless"), deltas_on_host=on_host).config
    names, code = config.tensor_names, config.experts[1].id
    assert {device for key, device in sent.items() if key.startswith("router.")} == {"cpu"}
    for part, device in (("embed", "cuda:0"), (".0.", "cuda:1"), (".1.", "cpu"), (".2.", "cuda:2")):
        found = {sent[f"experts.{code}.{n}.tensor"] for n, name in enumerate(names) if part in name}
        assert found == {"cpu" if on_host else device}


def test_a_device_map_counts_each_layer_with_its_deltas(tiny_merge, tmp_path):
    folder = tiny_merge("lossless")
    centre = sum(parameter.nbytes for parameter in load(folder).parameters())
    options = {"device_map": "auto", "offload_folder": tmp_path}
    options["max_memory"] = {"cpu": int(3.2 * centre)}
    assert not hasattr(load(folder, deltas_on_host=True, **options), "hf_device_map")
    places = load(folder, **options).hf_device_map
    layers = [places.get(f"backbone.model.layers.{number}") for number in range(3)]
    assert layers == ["cpu", "disk", "disk"]
    assert all(name.startswith("backbone") for name in places)


def test_a_device_map_may_name_the_experts_and_the_router_or_not(tiny_merge, tmp_path):
    folder, parts = (
        tiny_merge("paper"),
        ("embed_tokens", "layers.0", "layers.2", "norm", "rotary_emb"),
    )
    layers = {f"backbone.model.{part}": "cpu" for part in parts} | {"backbone.lm_head": "cpu"}
    layers["backbone.model.layers.1"] = "disk"
    for extra in ({}, {"experts": "cpu", "router": "cpu"}):
        model = load(folder, device_map=(given := layers | extra), offload_folder=tmp_path)
        assert given == layers | extra
        close(model(**batch()).logits, load(folder)(**batch()).logits)


@pytest.mark.parametrize("option", [{"tp_plan": "auto"}, {"tp_size": 2}, {"device_mesh": object()}])
def test_tensor_parallelism_is_refused_at_load(tiny_merge, option):
    with pytest.raises(OptionError, match="vLLM"):
        load(tiny_merge("lossless"), **option)


class NewTensors(TorchDispatchMode):
    """The tensors that operations allocate, and the most elements that any has."""

    def __init__(self):
        super().__init__()
        self.largest, self.made = 0, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
            self.made.append(weakref.ref(result))
        return result


@torch.no_grad()
@pytest.mark.parametrize("encoding", ["int4", "whole", slow("grid"), slow("sparse")])
def test_a_mixture_of_experts_is_never_copied(encoded, encoding):
    model = load(encoded(encoding, "mixtral"))
    stack = model.backbone.model.layers[0].mlp.experts.down_proj
    inputs = batch()["input_ids"][:, -2:]

    def no_matrix_is_held(tokens, scores):
        held = [own for made in new.made if (own := made()) is not None]
        shapes = {own.shape for own in held if not own.is_sparse_csr}
        assert stack.shape[1:] not in shapes
        return scores

    for route in ("math", MIXED[1], MIXED):
        with NewTensors() as new:
            model.generate(inputs, route=route, logits_processor=[no_matrix_is_held], **GREEDY)
        assert 0 < new.largest < stack.numel()


def test_deltas_on_host_stay_when_the_model_moves(tiny_merge):
    for on_host, place in ((True, "cpu"), (False, "meta")):
        model = load(tiny_merge("paper"), deltas_on_host=on_host).to("meta")
        assert model.device.type == "meta"
        assert {buffer.device.type for buffer in model.experts.buffers()} == {place}


@needs_gpu
@pytest.mark.parametrize("recipe", ["paper", "lossless"])
def test_merging_on_a_gpu_writes_the_same_model(tiny_merge, recipe):
    on_gpu, on_cpu = (load(tiny_merge(recipe, device=own)) for own in ("cuda", "cpu"))
    close(on_gpu(**batch(), route=MIXED).logits, on_cpu(**batch(), route=MIXED).logits, 2e-3)
    assert on_gpu.route(**batch()).leaders == on_cpu.route(**batch()).leaders


@needs_gpu
def test_auto_on_a_gpu_keeps_as_much(tiny_merge):
    options = {"budget": 0.5, "calibration_tokens": 512}
    folders = [tiny_merge("auto", device=own, **options) for own in ("cuda", "cpu")]
    on_gpu, on_cpu = ([own.fidelity for own in inspect(folder).experts] for folder in folders)
    assert on_gpu == pytest.approx(on_cpu, abs=2)
    assert_near(load(folders[0], device_map="cuda"), load(folders[0], fast_kernels=False))
