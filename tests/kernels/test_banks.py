"""Either kind of bank adds what its deltas' dense meanings add, computed in float64.

The Triton kernels need a CUDA device, or else TRITON_INTERPRET=1, with which they run on a CPU.
"""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreter import INTERPRETED, mend_interpreter, needs_triton
from oracles import random_delta

from mediator_hf.kernels import cpu, gpu, kept_bytes, table
from mediator_hf.kernels.engine_banks import delta_bank
from mediator_hf.kernels.slot_routes import FixedRoutes, SlotRoutes
from mediator_hf.runtime.deltas import Delta, Whole

# The rank of a grid picks its bits: 1, 2 and 4.
ENCODINGS = [("grid", 0), ("grid", 1), ("grid", 3), ("int4", 70), ("int4", 3), ("factors", 5)]
ENCODINGS += [("sparse", 0), ("whole", 0), None]
# Each slot is used alone, and in blends. One route names a slot twice, and one has no terms.
SLOTS = [[0, 0, 0], [3, 1, 7], [6, 2, 8], [7, 0, 0], [5, 4, 5], [0, 0, 0]]
COEFFICIENTS = [[1, 0, 0], [0.6, -2, 0.4], [1.5, 1, 1], [1, 0, 0], [0.5, 1, 0.25], [0, 0, 0]]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
KINDS = ["host", pytest.param("triton", marks=needs_triton)]


class Layer:
    """A random centre and a bank of its deltas, whose float64 `meanings` are [outputs, inputs]."""

    def __init__(self, kind, inputs, outputs, dtype, transposed=False, encodings=ENCODINGS):
        self.generator, self.dtype = torch.Generator().manual_seed(0), dtype
        if kind == "triton" and INTERPRETED:
            mend_interpreter()
            sizes = inputs, outputs, transposed
            self.bank = gpu.GpuBank([None] * len(encodings), *sizes, torch.device("cpu"))
        else:
            like = torch.empty(0, dtype=dtype, device="cpu" if kind == "host" else "cuda")
            self.bank = delta_bank(len(encodings), inputs, outputs, like, transposed)
        assert isinstance(self.bank, gpu.GpuBank) == (kind == "triton")
        self.weight, self.bias = 0.03 * self.normal(outputs, inputs), self.normal(outputs)
        self.meanings = torch.zeros(len(encodings), outputs, inputs, dtype=torch.float64)
        for slot, encoding in enumerate(encodings):
            self.put(slot, encoding)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def put(self, slot, encoding):
        centre = self.weight.T if self.bank.transposed else self.weight
        if encoding is None:
            delta, dense = None, torch.zeros(centre.shape)
        elif encoding[0] == "whole":
            delta = Whole.of(0.03 * self.normal(*centre.shape))
            dense = delta.tensor.double() - centre.double()
        else:
            spec, stored, dense = random_delta(encoding[0], centre.shape, slot, encoding[1])
            delta = Delta.from_spec(spec, centre.shape, **stored)
        self.bank.put(slot, delta)
        self.meanings[slot] = dense.T if self.bank.transposed else dense
        return delta

    def here(self, tensor):
        return tensor.to(self.bank.device, copy=True)

    def routes(self, index, slots=SLOTS, coefficients=COEFFICIENTS):
        tensors = torch.tensor(index), torch.tensor(slots), torch.tensor(coefficients).float()
        return SlotRoutes(*map(self.here, tensors))

    def changes(self, routes, tokens):
        """Return each token's route, and its change of the weight [tokens, outputs, inputs]."""
        index, slots, coefficients = (tensor.cpu() for tensor in routes)
        by_route = (coefficients[..., None, None] * self.meanings[slots]).sum(1)
        index = index.repeat_interleave(tokens // len(index))
        return index, by_route[index] * (index >= 0)[:, None, None]

    def check(self, found, centre, change):
        """Each token's error must be small beside its change, and none if it has no change."""
        errors = (found.cpu().double() - centre.double() - change).norm(dim=1)
        sizes = torch.where(change.any(1), change.norm(dim=1) + centre.double().norm(dim=1) / 4, 0)
        assert (errors <= TOLERANCES[self.dtype] * sizes).all(), errors / sizes

    def check_product(self, routes, tokens):
        x = self.normal(tokens, self.bank.inputs + 3)[:, 3:]
        shifts = self.normal(len(routes.slots), self.bank.outputs).float() / 8
        centre = (x.double() @ self.weight.double().T + self.bias).to(self.dtype)
        wider = self.here(torch.nn.functional.pad(centre, (2, 1)))
        x_here = x if self.bank.device.type == "cpu" else self.here(x)
        self.bank.add(wider[:, 2:-1], x_here, routes, self.here(self.bias), self.here(shifts))
        index, changes = self.changes(routes, tokens)
        change = (changes @ x.double()[..., None])[..., 0] + shifts[index] * (index >= 0)[:, None]
        self.check(wider[:, 2:-1], centre, change)
        assert not wider[:, [0, 1, -1]].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype", "transposed"),
    [
        (259, 35, torch.float32, False),
        (263, 33, torch.bfloat16, True),
        (7, 70, torch.float32, True),
        (131, 9, torch.float16, False),
    ],
)
@pytest.mark.parametrize("decoding", [True, False], ids=["decoding", "prompt"])
def test_any_mix_of_deltas(kind, inputs, outputs, dtype, transposed, decoding, monkeypatch):
    if not decoding:
        monkeypatch.setattr(gpu, "MOST_DECODING_TOKENS", 0)
    layer = Layer(kind, inputs, outputs, dtype, transposed)
    # The last block of tokens is partly filled, and uses few of the slots.
    layer.check_product(layer.routes([1, 2, -1, 5, 3, 4, 0]), 21 if decoding else 70)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_embedding(kind, dtype):
    layer = Layer(kind, 135, 37, dtype)
    routes, ids = (
        layer.routes([0, 1, 2, 3, 4, 5, -1, 1, 1]),
        torch.tensor([0, 36, 19, 5, 18, 1, 2, 37, -1]),
    )
    inside = ids.clamp(0, 36)
    found = layer.bank.add_rows(layer.here(layer.weight[inside]), layer.here(ids), routes)
    change = layer.changes(routes, 9)[1][range(9), inside] * (ids == inside)[:, None]
    layer.check(found, layer.weight[inside], change)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_random_banks_and_routes(kind, data):
    encodings = data.draw(st.lists(st.sampled_from(ENCODINGS), min_size=1, max_size=6))
    sizes = data.draw(st.integers(1, 140)), data.draw(st.integers(1, 40))
    layer = Layer(kind, *sizes, torch.float32, data.draw(st.booleans()), encodings)
    terms = data.draw(st.integers(1, 5))

    def three_routes(values):
        return [[data.draw(values) for _ in range(terms)] for _ in range(3)]

    slots = three_routes(st.integers(0, len(encodings) - 1))
    coefficients = three_routes(st.sampled_from([1, 0, -0.5, 2]))
    index = data.draw(st.lists(st.integers(-1, 2), min_size=1, max_size=4))
    tokens = len(index) * data.draw(st.integers(1, 3))
    layer.check_product(layer.routes(index, slots, coefficients), tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_depends_on_no_neighbour_even_a_damaged_one(kind):
    layer = Layer(kind, 257, 33, torch.float32, encodings=[("int4", 9), ("grid", 1), ("int4", 40)])
    layer.put(2, ("int4", 40)).strengths.fill_(torch.nan)
    terms = [[0, 1], [2, 1]], [[0.3, 0.7], [1, 1]]
    x, y = layer.here(layer.normal(3, 257)), layer.here(layer.normal(3, 33))
    together = layer.bank.add(y.clone(), x, layer.routes([1, 0, 1], *terms))
    assert together[0].isnan().all()
    assert torch.equal(together[1:2], layer.bank.add(y[1:2], x[1:2], layer.routes([0], *terms)))


@needs_triton
def test_recorded_launches_follow_new_routes_and_slots(monkeypatch):
    """A CUDA graph repeats its launches with the arguments that they had."""
    layer, launches = Layer("triton", 130, 20, torch.float32, encodings=[None, ("int4", 2)]), []
    layer.bank.reserve(Delta.from_spec("int4:40:float32", layer.weight.shape).to("meta"))
    routes = layer.routes([0, 0], [[1, 0], [0, 0]], [[1, 0], [0, 0]])
    x, y = layer.here(layer.normal(2, 130)), layer.here(torch.zeros(2, 20))
    with monkeypatch.context() as recording:
        recording.setattr(gpu, "launch", lambda *arguments: launches.append(arguments))
        layer.bank.add(y, x, routes)
    layer.put(0, ("int4", 40))
    new = layer.routes([1, 0], [[0, 0], [1, 0]], [[2, 0], [0.5, -1]])
    for tensor, values in zip(routes, new, strict=True):
        tensor.copy_(values)
    assert len(launches) == 2
    for arguments in launches:
        gpu.launch(*arguments)
    layer.check(
        y, torch.zeros(2, 20), (layer.changes(new, 2)[1] @ x.cpu().double()[..., None])[..., 0]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_emptied_slot_holds_and_adds_nothing(kind):
    layer = Layer(kind, 128, 128, torch.float32, encodings=[None, ("int4", 3)])
    gc.disable()
    try:
        for encoding in ENCODINGS[:-1]:
            buffers = [weakref.ref(buffer) for buffer in layer.put(0, encoding).buffers()]
            layer.put(0, None)
            assert not any(buffer() is not None for buffer in buffers)
    finally:
        gc.enable()
    layer.check_product(layer.routes([0], [[0, 1]], [[1, 1]]), 1)


def test_arguments_of_the_wrong_shape_never_reach_a_kernel():
    layer = Layer("host", 16, 8, torch.float32, encodings=[None])
    x, y, routes = torch.ones(2, 16), torch.ones(2, 8), layer.routes([0], [[0]], [[1]])
    for refused in (
        lambda: layer.bank.put(0, Whole.of(torch.ones(16, 8))),
        lambda: layer.bank.add(y, x[:1], routes),
        lambda: layer.bank.add(y.T.contiguous().T, x, routes),
        lambda: layer.bank.add(y, x, routes, bias=torch.ones(7)),
        lambda: layer.bank.add(y, x, routes, shifts=torch.ones(2, 8)),
        lambda: layer.bank.add(y, x, routes._replace(index=torch.zeros(3).long())),
        lambda: layer.bank.add(y, x, routes._replace(coefficients=torch.ones(1, 1).half())),
        lambda: layer.bank.add_rows(x, torch.zeros(3).long(), routes),
    ):
        with pytest.raises(ValueError, match=r"bank|segments"):
            refused()


@pytest.mark.parametrize("shape", [(128, 130), (128, 7)])
@pytest.mark.parametrize(("encoding", "rank"), ENCODINGS[:-2])
def test_what_a_kernel_keeps_is_known_before_a_delta_is_loaded(encoding, rank, shape):
    spec, stored, _ = random_delta(encoding, shape, rank=rank)
    delta, blank = (Delta.from_spec(spec, torch.Size(shape), **each) for each in (stored, {}))
    blank, own = blank.to("meta"), {each.untyped_storage().data_ptr() for each in stored.values()}
    entries = [table.described(delta, side, torch.device("cpu")) for side in (False, True)]
    assert sum(entry.nbytes for entry in entries) == table.kept_bytes(blank)
    struct, promised = cpu.described(delta, False), kept_bytes(blank, torch.empty(0))
    assert (promised is None) == (struct is None or cpu.kernel() is None)
    if promised is not None:
        tensors = struct.tensors.values()
        assert (
            sum(t.nbytes for t in tensors if t.untyped_storage().data_ptr() not in own) <= promised
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("index", [[0, 2, -1, 2], [2] * 4, [-1] * 4, [1, 3, 4, 5]])
def test_an_adder_adds_what_its_routes_say_to_its_own_columns(kind, index):
    layer = Layer(kind, 259, 35, torch.float32)
    routes, x = layer.routes(index), layer.normal(8, 259)
    centre = x @ layer.weight.T + layer.bias
    y, bias = (layer.here(torch.nn.functional.pad(ours, (3, 2))) for ours in (centre, layer.bias))
    layer.bank.adder(FixedRoutes(routes), start=3)(y, layer.here(x), bias)
    changes = (layer.changes(routes, 8)[1] @ x.double()[..., None])[..., 0]
    layer.check(y[:, 3:-2], centre, changes)
    assert not y[:, :3].any() and not y[:, -2:].any()


def test_room_for_any_delta_is_enough_for_each():
    bank = gpu.GpuBank([None], 4096, 3000, False, torch.device("cpu"))
    bank.reserve_any(2500)
    reserved = bank.room, bank.programs, bank.largest_rank
    with torch.device("meta"):
        for spec in ("grid:2:float32", "int4:2340:float32", "factors:2500:float32"):
            bank.reserve(Delta.from_spec(spec, torch.Size((3000, 4096))))
    assert (bank.room, bank.programs, bank.largest_rank) == reserved
