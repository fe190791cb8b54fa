"""The default router depends on none of torch's global settings, and changes none of them."""

import copy
import pickle

import pytest
import tiny
import torch
from oracles import PROMPTS, batch, close, load
from safetensors.torch import load_file


@pytest.fixture(params=["centre", "encoder"])
def folder(request, tiny_merge, with_encoder):
    return with_encoder if request.param == "encoder" else tiny_merge("lossless")


def probabilities(model):
    """Route a prompt, an empty prompt and a dialogue."""
    roles = ("user", "assistant", "user")
    turns = [{"role": role, "content": text} for role, text in zip(roles, PROMPTS, strict=True)]
    dialogue = tiny.tokenizer().apply_chat_template(turns, tokenize=False)
    with torch.device("cpu"):
        inputs = batch([PROMPTS[0], "", dialogue])
    return model.route(**inputs).probabilities


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_moves_no_route(folder, dtype):
    expected = probabilities(load(folder))
    torch.set_default_dtype(dtype)
    try:
        found = probabilities(load(folder))
    finally:
        torch.set_default_dtype(torch.float32)
    close(found, expected, 0.02)


def test_copies_and_another_default_device_give_the_same_routes(folder):
    model = load(folder)
    expected = probabilities(model)
    with torch.device("meta"):
        assert probabilities(model).equal(expected)
    assert probabilities(copy.deepcopy(model)).equal(expected)
    model.router = pickle.loads(pickle.dumps(model.router))
    assert probabilities(model).equal(expected)


def test_unpacking_the_networks_again_uses_no_random_numbers(folder):
    model = load(folder)
    expected, state = probabilities(model), torch.get_rng_state()
    stored = load_file(folder / "router.safetensors")
    model.router.load_state_dict(stored | {"steps": torch.zeros_like(stored["steps"])})
    assert not probabilities(model).equal(expected)
    model.router.load_state_dict(stored)
    assert probabilities(model).equal(expected)
    assert torch.get_rng_state().equal(state)
