"""Give a router its networks, which `training/train_networks.py` trains on model-written text."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

NETWORKS_FILE = "networks.safetensors"
# The sizes of the two finders. The small one is for a budget that has no room for the other.
FINDERS = {
    "large": {"buckets": 16384, "width": 32, "languages": 21},
    "small": {"buckets": 256, "width": 8, "languages": 21},
}
LARGE_FINDER_SHARE = 0.1


class Family(NamedTuple):
    """Embeddings of one family have cosines on one scale, and so share the other networks.

    Their prompts are broad if they are less than `broad` times as alike as everyday prompts are.
    """

    second_state: float
    whitening: float
    broad: float


# A lone encoder's family is its pooling. A language model's states vary mostly in a few directions.
FAMILIES = {
    "mean": Family(second_state=0.55, whitening=0.0, broad=1.45),
    "first": Family(second_state=0.0, whitening=0.0, broad=1.45),
    "paired": Family(second_state=0.75, whitening=0.0, broad=1.45),
    "centre": Family(second_state=0.0, whitening=0.5, broad=2.0),
}


def family_of(encoder_settings: dict | None) -> str:
    if not encoder_settings:
        return "centre"
    return "paired" if "companion" in encoder_settings else encoder_settings.get("pooling", "mean")


@cache
def _stored() -> dict[str, Tensor]:
    return safetensors.torch.load(files(__package__).joinpath(NETWORKS_FILE).read_bytes())


def packed_networks(finder: str, family: str) -> tuple[Tensor, Tensor]:
    """Return the codes and the steps of a finder, followed by those of a family's networks."""
    codes, steps = (
        torch.cat([_stored()[f"{name}.{part}"] for name in (finder, family)])
        for part in ("codes", "steps")
    )
    return codes, steps


def networks_bytes(finder: str) -> int:
    return sum(tensor.nbytes for tensor in packed_networks(finder, next(iter(FAMILIES))))


def finder_within(room_bytes: float) -> str:
    """Return the name of the finder for a router that shares this many bytes with the deltas."""
    return "large" if networks_bytes("large") <= LARGE_FINDER_SHARE * room_bytes else "small"
