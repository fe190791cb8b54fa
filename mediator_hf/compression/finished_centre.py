"""Read a finished centre, and remember what every expert needs to know about its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.model.streaming import Reader

# A norm or a distance is estimated from about this many entries of a tensor.
SAMPLE = 2**16


def is_centre(tensor: Tensor, centre: Tensor) -> bool:
    """Return whether a tensor equals the centre's, once it is rounded to the centre's dtype."""
    return torch.equal(tensor.to(centre.dtype), centre)


def sampled(tensor: Tensor) -> Tensor:
    """Return some of a tensor's entries, scaled so that their norm estimates the whole one's."""
    # An odd step, so that the sample does not stay in a few columns.
    step = tensor.numel() // SAMPLE | 1
    return tensor.flatten()[::step].float() * step**0.5


class CentreFacts(NamedTuple):
    is_base: bool
    squared_norm: float


class FinishedCentre:
    """The experts of a job share one of these, so each tensor is compared with the base's once."""

    def __init__(self, read: Reader, base: Checkpoint) -> None:
        self.read, self._base = read, base
        self._facts: dict[str, CentreFacts] = {}

    def facts(self, name: str) -> CentreFacts:
        if name not in self._facts:
            centre = self.read(name)
            is_base = is_centre(self._base.read(name), centre)
            self._facts[name] = CentreFacts(is_base, float(sampled(centre).norm()) ** 2)
        return self._facts[name]
