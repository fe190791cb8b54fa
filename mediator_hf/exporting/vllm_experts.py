"""Lay out an expert's packed deltas for vLLM, under keys that say all about them.

A key is "parameter/encoding:size:dtype/buffer", so a file's hash covers its description too.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from mediator_hf.kernels.table import is_readable
from mediator_hf.runtime.deltas import Delta, Factors, Int4Factors, Whole
from mediator_hf.runtime.errors import RepositoryError

from .vllm_manifest import Capacity


def rank_of(delta: Delta) -> int:
    """Return the rank of a low-rank delta, and 0 for any other."""
    return delta.size if isinstance(delta, Factors | Int4Factors) else 0


def packed(deltas: Mapping[str, Delta]) -> dict[str, Tensor]:
    """Return the tensors of an expert's file, given its `deltas` by the parameter's name."""
    return {
        f"{name}/{delta.spec}/{key}": buffer
        for name, delta in deltas.items()
        for key, buffer in delta.named_buffers()
    }


def unpacked(tensors: Mapping[str, Tensor], capacity: Capacity) -> dict[str, Delta]:
    """Undo `packed`."""
    buffers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        described, _, buffer = key.rpartition("/")
        buffers[described][buffer] = tensor
    deltas = {}
    for described, stored in buffers.items():
        name, _, spec = described.partition("/")
        deltas[name] = Delta.from_spec(spec, torch.Size(capacity.tensors[name].shape), **stored)
    return deltas


def check_deltas(tensors: Mapping[str, Tensor], capacity: Capacity) -> None:
    """Raise RepositoryError unless workers of this `capacity` can apply all of an expert's file.

    The kernels trust a delta's sizes, and an error in a worker would stop vLLM.
    """
    try:
        deltas = unpacked(tensors, capacity)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise RepositoryError(f"It has a delta that engine.json does not allow: {error}") from None
    for name, delta in deltas.items():
        if fault := _fault(delta, capacity.max_rank):
            raise RepositoryError(f"Its delta of {name} is damaged: {fault}.")


def _fault(delta: Delta, max_rank: int) -> str | None:
    for key, (shape, dtype) in delta.layout().items():
        buffer = delta.get_buffer(key)
        has_dtype = (
            buffer.is_floating_point() if isinstance(delta, Whole) else buffer.dtype == dtype
        )
        if buffer.shape != tuple(shape) or not has_dtype:
            return f"{key} has the wrong shape or dtype"
    if not is_readable(delta):
        return "the kernels cannot read its dtype or its size"
    if rank_of(delta) > max_rank:
        return "its rank is above the max_rank of engine.json"
    return delta.damage()
