"""Routing a mixture of experts allocates nothing as large as its stacked weights."""

import weakref

import pytest
import torch
from oracles import GREEDY, MIXED, batch, load, slow
from torch.utils._python_dispatch import TorchDispatchMode


class NewTensors(TorchDispatchMode):
    """Record the tensors that operations allocate, and the most elements that any has."""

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
    inputs, two_steps = batch()["input_ids"][:, -2:], GREEDY | {"max_new_tokens": 2}

    def no_matrix_is_held(tokens, scores):
        held = [tensor for made in new.made if (tensor := made()) is not None]
        shapes = {tensor.shape for tensor in held if not tensor.is_sparse_csr}
        assert stack.shape[1:] not in shapes
        return scores

    for route in ("math", MIXED[1], MIXED):
        with NewTensors() as new:
            model.generate(inputs, route=route, logits_processor=[no_matrix_is_held], **two_steps)
        assert 0 < new.largest < stack.numel()
