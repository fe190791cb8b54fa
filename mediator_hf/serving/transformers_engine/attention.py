"""SDPA for a packed row, one sequence at a time.

Under one mask, every query meets every sequence's keys, so a step's cost grows with the square of
the batch. On a CPU a call for each sequence is far cheaper.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sdpa_by_sequence"
STOCK = AttentionInterface()["sdpa"]


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    bounds: list[Any] = [kwargs.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k")]
    packed = all(isinstance(own, Tensor) for own in (*bounds, attention_mask))
    if not packed or kwargs.get("position_bias") is not None:
        return STOCK(module, query, key, value, attention_mask, **kwargs)
    queries, keys = ([slice(*pair) for pair in pairwise(own.tolist())] for own in bounds)
    outputs = [
        STOCK(
            module,
            query[:, :, q],
            key[:, :, k],
            value[:, :, k],
            attention_mask[..., q, k],
            **kwargs,
        )
        for q, k in zip(queries, keys, strict=True)
    ]
    return torch.cat([output for output, _ in outputs], dim=1), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
