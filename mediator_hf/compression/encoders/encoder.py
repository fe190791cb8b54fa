"""What an encoder is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.streaming import Reader
from mediator_hf.compression.planner import Candidate
from mediator_hf.compression.rescaling import ScaleCorrection
from mediator_hf.compression.sensitivity import Sensitivity
from mediator_hf.job.context import Job
from mediator_hf.runtime.deltas import Delta

# An upper bound on what one buffer adds to a safetensors header, the index and the config.
ENTRY_BYTES = 200
# A further 1% of the model's size must buy an expert this many points of fidelity.
LEAST_GAIN = 0.03


def module_bytes(module: torch.nn.Module | None) -> int:
    """What its buffers take of a budget."""
    return sum(buffer.nbytes + ENTRY_BYTES for buffer in module.buffers()) if module else 0


def stored_bytes(kind: type[Delta], shape: torch.Size, size: int, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        return module_bytes(kind(shape, size, dtype))


def linear_cost(kind: type[Delta], shape: torch.Size, dtype: torch.dtype) -> tuple[int, int]:
    """An encoding's bytes at size 0, and for each further unit of size."""
    fixed, first = (stored_bytes(kind, shape, size, dtype) for size in (0, 1))
    return fixed, first - fixed


@dataclass
class ExpertTensor:
    """One tensor of one expert, beside the centre's."""

    job: Job
    checkpoint: Checkpoint
    name: str
    read_centre: Reader

    @property
    def dtype(self) -> torch.dtype:
        return self.job.pool.dtype

    @property
    def shape(self) -> torch.Size:
        return self.job.pool.shapes[self.name]

    @property
    def whole_bytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize + ENTRY_BYTES

    def difference(self) -> Tensor:
        centre = self.read_centre(self.name).to(self.job.device)
        return self.job.read(self.checkpoint, self.name) - centre

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor] | None:
        """An adapter's own form of the delta, which holds only around the base."""
        factors, base = self.checkpoint.factors(self.name), self.job.pool.base
        if factors and torch.equal(
            self.read_centre(self.name).float(), base.read(self.name).float()
        ):
            return factors
        return None


@dataclass
class Pricing:
    """The search for the ways to store one delta.

    `candidates` are those found so far. The first stores nothing, and has the delta's whole error.
    """

    tensor: ExpertTensor
    delta: Tensor
    sensitivity: Sensitivity
    most_share: float
    max_rank: int | None = None
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def exact(self) -> Candidate:
        """The cheapest candidate that loses nothing."""
        exact = (own for own in self.candidates[1:] if not own.error)
        return min(exact, key=lambda own: own.bytes)

    @property
    def most_bytes(self) -> float:
        """Nothing larger is worth fitting."""
        return min(self.most_share * self.tensor.whole_bytes, self.exact.bytes)


class Encoder(ABC):
    """Prices one encoding for a delta, and later builds the candidate that the planner chose."""

    delta_class: ClassVar[type[Delta]]
    # Vectors are too small to be worth approximating.
    takes_vectors: ClassVar[bool] = False

    @abstractmethod
    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        """What is put in `fitted` waits on disk, and is given to `encode`."""

    @abstractmethod
    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta: ...

    def corrected(self, delta: Delta, correction: ScaleCorrection) -> Delta:
        """The delta scaled up, if the encoding shrinks what it stores."""
        return delta
