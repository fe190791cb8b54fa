"""Work out the most memory that a loaded delta takes, with all that is derived from it."""

import math
from typing import TypeGuard

import torch
from torch import Tensor

from .deltas import Delta, Factors, Grid, Int4Factors, Whole
from .products import installed_kernels, is_heavy

# Each delta is also a module, some tensors and a cache's entries, which are Python objects.
OBJECT_BYTES = 12_000


def lies_by_component(delta: Delta, device: torch.device) -> TypeGuard[Factors]:
    """Return whether, under a bound, a delta's left factor is laid out as the CPU kernel reads.

    The kernel then needs no copy of it. Such copies would lie among the activations in the heap,
    which they would break up as experts come and go.
    """
    return isinstance(delta, Factors) and len(delta.shape) == 2 and device.type == "cpu"


def product_bytes(delta: Delta, like: Tensor) -> int:
    """Return the most that products.py keeps in order to multiply inputs `like` by a delta."""
    if isinstance(delta, Whole) or len(delta.shape) < 2:
        return 0
    # Each matrix of a stack has a product of its own.
    edges = delta.height + math.prod(delta.shape[:-2]) * delta.width
    if isinstance(delta, Factors | Int4Factors) and not is_heavy(delta):
        return 4 * delta.size * edges
    if isinstance(delta, Grid | Int4Factors):
        codes = delta.shape.numel() if isinstance(delta, Grid) else delta.size * edges
        # torch's kernel pads to 32, and has 4 bits for each code and 4 bytes for each 32 of them.
        return 8 * edges + (codes + 31 * edges) * 5 // 8
    if like.device.type not in ("cpu", "cuda"):
        return 4 * delta.shape.numel()
    return 8 * (delta.size + edges)


def footprint(delta: Delta, like: Tensor, on_host: bool, fast_kernels: bool) -> int:
    """Return the bytes of a delta whose layer has the dtype and the device of `like`.

    `delta` may be blank. If it is kept `on_host`, the layer's device gets a copy of it.
    """
    stored = delta.shape.numel() * like.itemsize if isinstance(delta, Whole) else delta.nbytes
    kernels = installed_kernels() if fast_kernels else None
    derived = None if kernels is None else kernels.kept_bytes(delta, like)
    if derived is None:
        derived = product_bytes(delta, like)
    elif lies_by_component(delta, like.device):
        derived = 0
    if len(delta.shape) > 2 and isinstance(delta, Int4Factors):
        # Its matrices share bytes, so they are taken apart.
        derived += stored + delta.shape[0] * (delta.width + delta.size)
    copies = 2 if on_host and not like.is_cpu else 1
    objects = 1 + (0 if len(delta.shape) < 3 or isinstance(delta, Whole) else delta.shape[0])
    return copies * stored + derived + objects * OBJECT_BYTES
