"""The native CPU kernel gives what each delta's dense meaning gives."""

import functools
import itertools
import math
import os
import shlex
import shutil
from unittest.mock import Mock

import pytest
import torch
from oracles import close, random_delta

from mediator_hf.kernels import cpu, native
from mediator_hf.kernels.cpu import KernelLayer, described
from mediator_hf.runtime.deltas import Delta

COMPILER = shlex.split(os.environ.get("CC") or "cc")[0]
pytestmark = pytest.mark.skipif(not shutil.which(COMPILER), reason="needs a C compiler")

# These fill whole vectors, or leave each kind of remainder.
SIZES = [121, 128, 129, 135, 192, 255, 300]
# A grid's bits follow from the rank: 2, 1, 4, 2 and 1. Factors of odd rank are in bfloat16.
KINDS = list(itertools.product(["int4", "grid", "factors"], [1, 2, 7, 33, 70]))
ROWS_AND_TOKENS = [(1, 1), (3, 1), (2, 3), (5, 7), (1, 70), (2, 1), (1, 4)]
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(
    autouse=True,
    scope="module",
    params=[
        "default",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("portable", "AVX2", "clang")),
    ],
)
def build(request, tmp_path_factory):
    """Run the tests on the library that users get, and on the others that can run here."""
    name, folder = request.param, tmp_path_factory.mktemp("kernel")
    if name == "clang" and not shutil.which("clang"):
        pytest.skip("needs clang")
    if name == "AVX2" and native.instruction_set() != "AVX512":
        pytest.skip("AVX2 is the default here, or is missing")
    with pytest.MonkeyPatch.context() as patch:
        if name == "default":
            assert cpu.kernel() is not None, "cpu.c must compile wherever there is a compiler"
        else:
            if name == "clang":
                patch.setenv("CC", "clang")
                path = native.compile_for_this_processor(folder)
            else:
                path = native.compile_library(folder, native.INSTRUCTION_FLAGS.get(name, ()))
            library = native.open_library(path)
            patch.setattr(cpu, "kernel", lambda: library)
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def layer_of(experts, shape, transposed):
    """Return the kernel's layer, and the deltas' meanings as [experts, outputs, inputs]."""
    structs, matrices = [], []
    for seed, (encoding, rank) in enumerate(experts):
        spec, stored, dense = random_delta(encoding, shape, seed, rank)
        if encoding == "factors" and rank % 2:
            spec = spec.replace("float32", "bfloat16")
            stored = {name: factor.bfloat16() for name, factor in stored.items()}
            dense = stored["left"].float() @ stored["right"].float()
        structs.append(described(Delta.from_spec(spec, torch.Size(shape), **stored), transposed))
        matrices.append(dense.T if transposed else dense)
    outputs, inputs = matrices[0].shape
    return KernelLayer(structs, inputs, outputs, transposed), torch.stack(matrices)


def some_coefficients(segments, experts):
    """Return numbers of either sign, of which about a third are zero."""
    return torch.randn(segments, experts) * (torch.rand(segments, experts) > 0.3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_any_mix_of_deltas(transposed, dtype):
    torch.manual_seed(0)
    for case, kind in enumerate(KINDS):
        experts = [kind, KINDS[(4 * case + 1) % 15], KINDS[(7 * case + 3) % 15]][: 1 + case % 3]
        shape = SIZES[case % 7], SIZES[(3 * case + transposed) % 7]
        layer, matrices = layer_of(experts, shape, transposed)
        weight = (0.1 * torch.randn(layer.outputs, layer.inputs)).to(dtype)
        bias = torch.randn(layer.outputs).to(dtype)
        for rows, tokens in ROWS_AND_TOKENS:
            x = torch.randn(rows, tokens, layer.inputs).to(dtype)
            coefficients = some_coefficients(rows, len(experts))
            row_deltas = torch.tensordot(coefficients.double(), matrices.double(), 1)
            change = x.double() @ row_deltas.mT
            centre = x.double() @ weight.double().T + bias
            tolerance = 1e-4 if dtype == torch.float32 else 2**-8
            found = layer.run(x, weight, bias, None, coefficients)
            close(found.double(), centre + change, tolerance)
            y = centre.to(dtype)
            expected = y + change
            close(layer.add(y, x, coefficients).double(), expected, tolerance)
        for expert, matrix in enumerate(matrices):
            parts = [part.float() for part in layer.unpack(expert, 0.7, dtype)]
            error = functools.reduce(torch.mm, parts) - 0.7 * matrix.T
            assert error.norm() < 2**-7 * matrix.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_token_depends_on_neither_neighbours_nor_threads(set_threads, transposed, dtype):
    layer, _ = layer_of([("int4", 33), ("grid", 1), ("grid", 2)], (300, 254), transposed)
    torch.manual_seed(0)
    x, coefficients = torch.randn(200, layer.inputs).to(dtype), some_coefficients(200, 3)
    weight = torch.randn(layer.outputs, layer.inputs).to(dtype)

    def outputs(tokens):
        return layer.run(x[tokens], weight, None, None, coefficients[tokens])

    set_threads(1)
    alone = torch.cat([outputs([token]) for token in range(len(x))])
    for count in (1, 2, 3):
        set_threads(count)
        for tokens in (5, 40, 200):
            assert torch.equal(outputs(slice(tokens)), alone[:tokens])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "routes", [[[0.5, 0.3, -2, 0, 1]], [[0.5, 0, -2, 1, 1], [0, 1, 1, 0, 1], [1, 0.3, 0, 0, 1]]]
)
def test_many_tokens_are_multiplied_by_unpacked_deltas(routes, transposed, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "most_tokens_for_centre", lambda dtype: 0)
    monkeypatch.setattr(cpu, "torch_has_fast_product", lambda dtype: True)
    monkeypatch.setattr(cpu, "is_tuned_here", lambda: True)
    experts = [("int4", 70), ("grid", 1), ("factors", 65), ("grid", 2), ("int4", 7)]
    layer, matrices = layer_of(experts, (135, 192), transposed)
    layer.unpack = Mock(wraps=layer.unpack)
    torch.manual_seed(0)
    x, coefficients = torch.randn(3, 64, layer.inputs).to(dtype), torch.tensor(routes)
    weight = (0.02 * torch.randn(layer.outputs, layer.inputs)).to(dtype)
    bias, untouched = torch.randn(layer.outputs).to(dtype), weight.clone()
    centre = torch.nn.functional.linear(x, weight, bias)
    change = x.float() @ torch.tensordot(coefficients, matrices, 1).mT
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    whole_layer = layer.linear(x, weight, bias, coefficients)
    for found in (whole_layer, layer.add(centre.clone(), x, coefficients)):
        assert (found - centre.float() - change).norm() < tolerance * change.norm()
    # The fourth delta has too few tokens, and the last has too low a rank.
    assert {call.args[0] for call in layer.unpack.call_args_list} == {0, 1, 2}
    assert torch.equal(weight, untouched)
    assert torch.equal(coefficients, torch.tensor(routes))


@pytest.mark.parametrize(
    ("instructions", "is_amd", "has_openmp", "torch_is_faster", "expected"),
    [
        ("AVX2", False, True, False, math.inf),
        ("AVX512", True, True, True, cpu.FEW_TOKENS),
        ("AVX512", False, True, True, 0),
        ("AVX512", True, False, True, 0),
        ("DEFAULT", False, True, False, 0),
    ],
)
def test_the_centre_is_left_to_torch_where_the_kernel_is_not_known_to_be_faster(
    instructions, is_amd, has_openmp, torch_is_faster, expected, monkeypatch
):
    monkeypatch.setattr(native, "instruction_set", lambda: instructions)
    monkeypatch.setattr(native, "is_amd", lambda: is_amd)
    monkeypatch.setattr(native, "openmp_of_torch", lambda: [] if has_openmp else None)
    monkeypatch.setattr(cpu, "torch_has_fast_product", lambda dtype: torch_is_faster)
    monkeypatch.setattr(cpu, "is_tuned_here", cpu.is_tuned_here.__wrapped__)
    assert cpu.most_tokens_for_centre.__wrapped__(torch.bfloat16) == expected


@pytest.mark.parametrize("tokens", [0, 3, 40])
def test_a_layer_takes_a_weight_in_any_memory_order(tokens):
    layer, matrices = layer_of([("int4", 2)], (128, 135), False)
    x, weight = torch.randn(tokens, 135), torch.randn(135, 128).T
    for stored in (weight, weight.contiguous()):
        close(layer.linear(x, stored, None, torch.ones(1, 1)), x @ (weight + matrices[0]).T)


def test_every_exponent_gives_its_scale():
    exponents = torch.arange(259).clamp(max=255).byte()
    codes = torch.full((1, 33), 255, dtype=torch.uint8)
    stored = {"codes": codes, "steps": torch.tensor([2.0]), "exponents": exponents}
    delta = Delta.from_spec("grid:1:float32", torch.Size((1, 259)), **stored)
    layer = KernelLayer([described(delta, False)], 259, 1, False)
    [scales] = layer.unpack(0, 1.0, torch.float32)
    torch.testing.assert_close(scales[:, 0], 2 ** (exponents / -8), atol=0, rtol=1e-6)


def test_a_new_layer_follows_deltas_into_shared_memory():
    layer, matrices = layer_of([("int4", 7)], (128, 135), False)
    for tensor in layer.deltas[0].tensors.values():
        tensor.share_memory_()
    moved = KernelLayer(layer.deltas, 135, 128, False)
    assert moved.array[0].first == layer.deltas[0].tensors["first"].data_ptr()
    x = torch.randn(2, 135)
    close(moved.add(torch.zeros(2, 128), x, torch.ones(1, 1)), x @ matrices[0].T)


def test_arguments_of_the_wrong_size_never_reach_the_kernel():
    layer, _ = layer_of([("int4", 2)], (128, 128), False)
    with pytest.raises(ValueError, match="128 inputs"):
        layer.add(torch.zeros(2, 128), torch.ones(2, 64), torch.ones(1, 1))
    for coefficients in (torch.ones(1, 2), torch.ones(1, 1, dtype=torch.bfloat16)):
        with pytest.raises(ValueError, match="1 float32 coefficients"):
            layer.add(torch.zeros(2, 128), torch.ones(2, 128), coefficients)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_packed_layer_of_the_router_with_its_outliers(bits):
    torch.manual_seed(0)
    rows, width = 37, 96
    codes = torch.randint(256, (rows, width * bits // 8), dtype=torch.uint8)
    steps, bias, x = torch.randn(rows), torch.randn(rows), torch.randn(2, 9, width)
    places, corrections = torch.randperm(rows * width)[:20], 50 * torch.randn(20)
    planes = [(codes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    weight = (torch.cat(planes, 1) - (2**bits - 1) / 2) * steps[:, None]
    weight.view(-1)[places] += corrections
    layer = cpu.packed_linear(codes, bits, width, steps, places, corrections, bias)
    close(layer(x), x @ weight.T + bias, 2e-3)
    for place in (-1, rows * width):
        places[0] = place
        with pytest.raises(IndexError, match="outside"):
            cpu.packed_linear(codes, bits, width, steps, places, corrections, bias)
