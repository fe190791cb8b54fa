"""The twin and lora baselines equal a stock model that is merged by hand."""

import pytest
import torch
from oracles import load
from task_vectors import IDS, base_and_vectors, stock_model


@pytest.mark.parametrize(("recipe", "scale", "rank"), [("twin", 0.3, None), ("lora", 0, 32)])
def test_low_rank_baselines_equal_a_hand_merged_model(pool, merged, recipe, scale, rank):
    def truncated(matrix):
        if matrix.ndim == 1:
            return matrix
        u, s, v = torch.linalg.svd(matrix, full_matrices=False)
        kept = rank or min(matrix.shape) // 10
        return u[:, :kept] * s[:kept] @ v[:kept]

    model = load(merged(recipe))
    assert model.config.expert_names == ["math", "code", "qa"]
    route, (base, vectors) = model.route(IDS), base_and_vectors(pool())
    if recipe == "twin":
        torch.testing.assert_close(route.weights, route.probabilities)
    expected = {}
    for name, stack in vectors.items():
        shared = scale * stack.sum(0)
        parts = torch.stack([truncated(vector - shared) for vector in stack])
        expected[name] = base[name] + shared + torch.tensordot(route.weights[0], parts, 1)
    by_hand = stock_model(pool(), expected)(IDS).logits
    torch.testing.assert_close(model(IDS, route=route).logits, by_hand, atol=5e-3, rtol=0)
    # In bare text, only the last position has the route of the whole.
    torch.testing.assert_close(model(IDS).logits[:, -1], by_hand[:, -1], atol=5e-3, rtol=0)
