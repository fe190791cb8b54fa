"""Compare the ways in which a merge applies its packed deltas."""

import torch
from oracles import batch

PACKED = ["sparse", "int4", "grid", "factors"]


@torch.no_grad()
def step_logits(model, route):
    """Return the logits of one decoding step, on tokens that no rounding can change."""
    inputs = batch()["input_ids"][:, -8:]
    cache = model(inputs[:, :-1], route=route, use_cache=True).past_key_values
    return model(inputs[:, -1:], past_key_values=cache).logits


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-12))
