"""The native CPU kernel against each delta's dense meaning."""

import ctypes
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import close, random_delta

from mediator_hf.runtime import cpu_kernel, routed_linear
from mediator_hf.runtime.cpu_kernel import KernelLayer, described
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.sentence_encoder import PackedLinear, PackedTensor

needs_kernel = pytest.mark.skipif(cpu_kernel.kernel() is None, reason="needs a C compiler")
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
# Whole vectors, and every kind of remainder.
sizes = st.sampled_from([121, 128, 129, 135, 192, 255, 300])
# A grid's bits follow from the rank: 2, 1, 4, 2 and 1.
kinds = st.tuples(st.sampled_from(["int4", "grid", "factors"]), st.sampled_from([1, 2, 7, 33, 70]))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def layer_of(experts, shape, transposed):
    """The kernel's layer, and each expert's delta as [outputs, inputs]."""
    structs, matrices = [], []
    for seed, (encoding, rank) in enumerate(experts):
        spec, stored, dense = random_delta(encoding, shape, seed, rank)
        if encoding == "factors" and rank % 2:
            spec = spec.replace("float32", "bfloat16")
            stored = {name: own.bfloat16() for name, own in stored.items()}
            dense = stored["left"].float() @ stored["right"].float()
        structs.append(described(Delta.from_spec(spec, torch.Size(shape), **stored), transposed))
        matrices.append(dense.T if transposed else dense)
    outputs, inputs = matrices[0].shape
    return KernelLayer(structs, inputs, outputs, transposed), torch.stack(matrices)


@needs_kernel
@quick
@given(
    st.lists(kinds, min_size=1, max_size=3),
    st.tuples(sizes, sizes),
    st.booleans(),
    st.sampled_from([(1, 1), (3, 1), (2, 3), (5, 7), (1, 70)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_any_mix_of_deltas(experts, shape, transposed, rows_and_tokens, dtype):
    layer, matrices = layer_of(experts, shape, transposed)
    torch.manual_seed(0)
    x = torch.randn(*rows_and_tokens, layer.inputs).to(dtype)
    weight, bias = (0.1 * torch.randn_like(matrices[0])).to(dtype), torch.randn(layer.outputs)
    weight, bias = weight.contiguous(), bias.to(dtype)
    gates = torch.randn(len(x), len(experts)).relu()
    change = torch.einsum("re,eoi,rti->rto", gates.double(), matrices.double(), x.double())
    centre = x.double() @ weight.double().T + bias
    tolerance = 1e-4 if dtype == torch.float32 else 2**-8
    close(layer.linear(x, weight, bias, gates).double(), centre + change, tolerance)
    y = centre.to(dtype)
    expected = y + change
    layer.add(y, x, gates)
    close(y.double(), expected, tolerance)
    for expert, matrix in enumerate(matrices):
        found = functools.reduce(torch.mm, [own.float() for own in layer.unpacked(expert, 0.7)])
        assert (found - 0.7 * matrix.T).norm() < 2**-7 * matrix.norm()


@needs_kernel
@pytest.mark.parametrize("transposed", [False, True])
def test_a_token_depends_on_neither_neighbours_nor_threads(threads, transposed):
    layer, _ = layer_of([("int4", 33), ("grid", 1), ("grid", 2)], (300, 255), transposed)
    torch.manual_seed(0)
    x, gates = torch.randn(200, layer.inputs), torch.randn(200, 3).relu()
    weight = torch.randn(layer.outputs, layer.inputs)
    alone = torch.cat([layer.linear(x[[n]], weight, None, gates[[n]]) for n in range(len(x))])
    for count in (1, 2, 3):
        threads(count)
        for tokens in (5, 40, 200):
            together = layer.linear(x[:tokens], weight, None, gates[:tokens])
            assert torch.equal(together, alone[:tokens])


@needs_kernel
@pytest.mark.parametrize("transposed", [False, True])
def test_a_long_prompt_in_bfloat16_is_multiplied_by_unpacked_deltas(transposed, monkeypatch):
    monkeypatch.setattr(routed_linear, "has_bfloat16", lambda: True)
    monkeypatch.setattr(KernelLayer, "add", None)
    layer, matrices = layer_of(
        [("int4", 33), ("grid", 1), ("factors", 2), ("grid", 2)], (135, 192), transposed
    )
    torch.manual_seed(0)
    x, gates = torch.randn(2, 64, layer.inputs).bfloat16(), torch.tensor([[0.5, 0.3, 0.2, 0.0]])
    weight, bias = 0.02 * torch.randn(layer.outputs, layer.inputs), torch.randn(layer.outputs)
    weight, bias, plan = weight.bfloat16(), bias.bfloat16(), routed_linear.DeltaPlan(gates, layer)
    centre = torch.nn.functional.linear(x, weight, bias)
    change = torch.einsum("e,eoi,rti->rto", gates[0], matrices, x.float())
    for found in (plan.linear(x, weight, bias), plan.add(centre.clone(), x)):
        assert (found - centre.float() - change).norm() < 0.03 * change.norm()


@needs_kernel
def test_inputs_of_the_wrong_size_never_reach_the_kernel():
    layer, _ = layer_of([("int4", 2)], (128, 128), False)
    with pytest.raises(ValueError, match="128 inputs"):
        layer.linear(torch.ones(2, 64), None, torch.zeros(128), torch.ones(1, 1))


@needs_kernel
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_packed_layer_of_the_router_with_its_outliers(bits):
    torch.manual_seed(0)
    packed = PackedTensor((37, 100), bits, 20)
    packed.codes.random_(256), packed.steps.normal_(), packed.outliers.normal_(std=50)
    packed.places.copy_(torch.randperm(3700)[:20])
    x, bias = torch.randn(2, 9, 100), torch.randn(37)
    close(PackedLinear(packed, bias)(x), x @ packed.dense().T + bias, 2e-3)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_there_is_no_kernel(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(cpu_kernel, "HF_MODULES_CACHE", tmp_path)
    assert cpu_kernel.kernel.__wrapped__() is None
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("damage", ["cut short", "zeroed", "without its hash"])
def test_a_damaged_kernel_is_rebuilt(damage, tmp_path, monkeypatch):
    # The real source takes seconds to compile.
    monkeypatch.setattr(cpu_kernel, "SOURCE", "int answer(void) { return 42; }")
    path = cpu_kernel.compiled(tmp_path)
    whole, built_at = path.read_bytes(), path.stat().st_mtime_ns
    assert cpu_kernel.compiled(tmp_path).stat().st_mtime_ns == built_at
    path.write_bytes(whole[:999].ljust(len(whole) * (damage == "zeroed"), b"\0"))
    if damage == "without its hash":
        path.with_suffix(".sha256").unlink()
    assert cpu_kernel.compiled(tmp_path).read_bytes() == whole
    assert ctypes.CDLL(str(path)).answer() == 42
