"""What people do to a loaded model must leave its answers alone."""

import copy

import pytest
import torch
from oracles import MIXED, batch, close, load, slow
from torch import nn

pytest_plugins = ["merge_fixtures"]


@pytest.fixture
def merged(packed):
    return packed("int4")


class Steering(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def wrap_modules(model):
    layers = model.backbone.model.layers
    layers[0].mlp, layers[1].mlp.up_proj = Steering(layers[0].mlp), Steering(layers[1].mlp.up_proj)
    return model


def compile_whole(model):
    return torch.compile(model, backend="eager")


def move_to_shared_memory(model):
    for tensor in model.state_dict().values():
        tensor.share_memory_()
    # Whatever was freed is now likely to hold something else.
    model.litter = [torch.full((2**n,), torch.nan) for n in range(4, 13) for _ in range(200)]
    return model


@torch.no_grad()
@pytest.mark.parametrize("change", [wrap_modules, move_to_shared_memory, slow(compile_whole)])
def test_a_harmless_change(merged, change):
    # A copy's tensors are on the heap, not mapped from the file.
    model = copy.deepcopy(load(merged[0]))
    expected = model(**batch(), route=MIXED).logits
    close(change(model)(**batch(), route=MIXED).logits, expected)


def test_the_routers_encoder_in_shared_memory(with_encoder):
    model = copy.deepcopy(load(with_encoder))
    expected = model.route(**batch()).probabilities
    assert torch.equal(move_to_shared_memory(model).route(**batch()).probabilities, expected)


@torch.no_grad()
def test_embeddings_as_inputs_and_an_early_exit(merged):
    model, expert = load(merged[0]), copy.deepcopy(merged[1]["code"])
    vectors = expert.get_input_embeddings()(batch()["input_ids"])
    for depth in (3, 2):
        model.backbone.config.num_hidden_layers = expert.config.num_hidden_layers = depth
        close(
            model(inputs_embeds=vectors, route="code").logits, expert(inputs_embeds=vectors).logits
        )


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_the_deltas(merged):
    model, tokens = load(merged[0]).requires_grad_(False), batch()["input_ids"]
    traced = torch.jit.trace(lambda ids: model(ids, route="code").logits, tokens, check_trace=False)
    close(traced(tokens.flip(1)), merged[1]["code"](tokens.flip(1)).logits)
