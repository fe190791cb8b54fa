"""The Triton kernel gives what each delta's dense meaning gives.

It needs a CUDA device, or else TRITON_INTERPRET=1, with which the same code runs on a CPU.
"""

import os

import pytest
import torch
from oracles import random_delta

from mediator_hf.kernels import gpu
from mediator_hf.runtime.deltas import Delta

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
needs_triton = pytest.mark.skipif(
    not (INTERPRETED or torch.cuda.is_available()), reason="needs CUDA or TRITON_INTERPRET=1"
)


def delta_and_meaning(encoding, shape, rank):
    spec, stored, dense = random_delta(encoding, shape, rank=rank)
    return Delta.from_spec(spec, torch.Size(shape), **stored), dense


@needs_triton
@pytest.mark.parametrize("transposed", [False, True])
# The rank of a grid picks its bits: 1, 2 and 4.
@pytest.mark.parametrize(
    ("encoding", "rank"), [("grid", 0), ("grid", 1), ("grid", 3), ("int4", 45)]
)
@pytest.mark.parametrize(("shape", "tokens"), [((33, 259), 1), ((160, 7), 19)])
def test_a_packed_product(encoding, rank, shape, tokens, transposed):
    delta, dense = delta_and_meaning(encoding, shape, rank)
    matrix = dense if transposed else dense.T
    x = torch.randn(tokens, len(matrix), generator=torch.Generator().manual_seed(0))
    product = gpu.packed_product(delta, transposed, DEVICE)
    found, expected = product(x.to(DEVICE)).cpu(), x @ matrix
    # A GPU multiplies in TF32.
    assert (found - expected).norm() < (1e-5 if INTERPRETED else 5e-3) * expected.norm()
    assert torch.equal(product(x[-1:].to(DEVICE)).cpu(), found[-1:])


@pytest.mark.parametrize(("encoding", "rank"), [("int4", 40), ("factors", 64), ("sparse", 0)])
def test_other_deltas_are_left_to_torch(encoding, rank):
    delta, _ = delta_and_meaning(encoding, (64, 64), rank)
    assert gpu.packed_product(delta, False, torch.device("cpu")) is None


def test_a_long_prompt_is_left_to_torch(monkeypatch):
    monkeypatch.setattr(gpu, "launch", None)
    product = gpu.packed_product(delta_and_meaning("grid", (8, 8), 1)[0], False, "cpu")
    assert product(torch.ones(gpu.MOST_TOKENS + 1, 8)) is None
