"""Read a tiny pool's task vectors, and build the stock model that a baseline's formula gives."""

import tiny
import torch
from oracles import load

TOKENIZER = tiny.tokenizer()
IDS = torch.tensor([TOKENIZER.encode("12+34 56*7 (x) nation")])


def weights(folder):
    return dict(load(folder).named_parameters())


def base_and_vectors(pool):
    base, experts = weights(pool.base), list(map(weights, pool.experts.values()))
    return base, {
        name: torch.stack([expert[name] - base[name] for expert in experts]) for name in base
    }


def stock_model(pool, tensors):
    model = load(pool.base)
    for name, parameter in model.named_parameters():
        parameter.copy_(tensors[name])
    return model
