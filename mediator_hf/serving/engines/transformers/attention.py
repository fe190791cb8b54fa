"""Compute attention for a packed row one sequence at a time.

Under one mask, every query meets every sequence's keys, so a step's cost grows with the square of
the batch. On a CPU a call for each sequence is far cheaper.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "sdpa_by_sequence"
STOCK = AttentionInterface()["sdpa"]


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """Attend as transformers' SDPA does, and return the output [1, tokens, heads, width].

    `query` is shaped [1, heads, tokens, width], and `key` and `value` [1, key heads, keys, width].
    A row that is not packed goes to the stock function.
    """
    bounds: list[Any] = [kwargs.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k")]
    packed = all(isinstance(argument, Tensor) for argument in (*bounds, attention_mask))
    if not packed or kwargs.get("position_bias") is not None:
        return STOCK(module, query, key, value, attention_mask, **kwargs)
    queries, keys = ([slice(*pair) for pair in pairwise(ends.tolist())] for ends in bounds)
    # The sequences that are decoding come first. A sliding window may hide some of their keys.
    count = next((n for n, span in enumerate(queries) if span.stop != n + 1), len(queries))
    outputs = []
    if count and attention_mask[..., :count, :].eq(0).sum() == keys[count - 1].stop:
        outputs = [_decode(query[:, :, :count], key, value, keys, kwargs.get("scaling"))]
        queries, keys = queries[count:], keys[count:]
    for q, k in zip(queries, keys, strict=True):
        tensors = query[:, :, q], key[:, :, k], value[:, :, k], attention_mask[..., q, k]
        outputs.append(STOCK(module, *tensors, **kwargs)[0])
    return torch.cat(outputs, dim=1), None


def _decode(
    query: Tensor, key: Tensor, value: Tensor, keys: list[slice], scale: float | None
) -> Tensor:
    """Attend for sequences of one query that sees all its keys. `keys` has each one's span.

    The query heads that share a key head take the place of tokens, so that no key is repeated.
    """
    _, heads, count, width = query.shape
    grouped = query.transpose(1, 2).reshape(count, key.shape[1], -1, width)
    sizes = [span.stop - span.start for span in keys]
    parts = zip(grouped.split(1), key.split(sizes, 2), value.split(sizes, 2), strict=False)
    # torch's 16-bit kernel is several times slower on keys that lie as far apart as these.
    outputs = [
        scaled_dot_product_attention(q.float(), k.float(), v.float(), scale=scale)
        for q, k, v in parts
    ]
    return torch.cat(outputs).to(query.dtype).reshape(1, count, heads, -1)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
