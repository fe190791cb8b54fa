"""What an encoder is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.compression.calibration.sensitivity import Sensitivity, as_matrix, squared_norm
from mediator_hf.compression.planning.planner import Candidate, gain_per_byte
from mediator_hf.compression.planning.rescaling import ScaleCorrection
from mediator_hf.job.context import Job
from mediator_hf.runtime.deltas import Delta

# An upper bound on what one buffer adds to a safetensors header, the index and the config.
ENTRY_BYTES = 200
# A further 1% of the model's size must buy an expert this many points of fidelity.
LEAST_GAIN = 0.03

DeltaClass = Callable[[torch.Size, int, torch.dtype], Delta]


def module_bytes(module: torch.nn.Module | None) -> int:
    """What its buffers take of a budget."""
    return sum(buffer.nbytes + ENTRY_BYTES for buffer in module.buffers()) if module else 0


@lru_cache(4096)
def stored_bytes(kind: DeltaClass, shape: torch.Size, size: int, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        return module_bytes(kind(shape, size, dtype))


def linear_cost(kind: DeltaClass, shape: torch.Size, dtype: torch.dtype) -> tuple[int, int]:
    """An encoding's bytes at size 0, and for each further unit of size."""
    fixed, first = (stored_bytes(kind, shape, size, dtype) for size in (0, 1))
    return fixed, first - fixed


def is_centre(tensor: Tensor, centre: Tensor) -> bool:
    """Once it is rounded as the centre was."""
    return torch.equal(tensor.to(centre.dtype), centre)


@dataclass
class ExpertTensor:
    """One tensor of one expert, beside the centre's."""

    job: Job
    checkpoint: Checkpoint
    name: str
    read_centre: Reader
    read_sensitivity: Callable[[], Sensitivity]

    @cached_property
    def sensitivity(self) -> Sensitivity:
        return self.read_sensitivity().to(self.job.device)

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
        own = self.checkpoint.read(self.name).to(self.job.device, torch.float32, copy=True)
        return own.sub_(self.read_centre(self.name).to(self.job.device))

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor] | None:
        """An adapter's own form of the delta, which holds only around the base."""
        factors, base = self.checkpoint.factors(self.name), self.job.pool.base
        is_around_base = factors and is_centre(base.read(self.name), self.read_centre(self.name))
        return factors if is_around_base else None


@dataclass
class Pricing:
    """The search for the ways to store one delta.

    `candidates` are those found so far. The first stores nothing, and has the delta's whole error.
    No low-rank factors are fitted past `most_fitted` bytes, nor past `max_rank`, nor once a further
    1% of the tensor's bytes would remove less than `least_gain` percent of its squared error.
    """

    tensor: ExpertTensor
    most_fitted: float
    least_gain: float = LEAST_GAIN
    max_rank: int | None = None
    most_grid_bits: int = 4
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def sensitivity(self) -> Sensitivity:
        return self.tensor.sensitivity

    @cached_property
    def matrix(self) -> Tensor:
        return as_matrix(self.tensor.difference())

    @cached_property
    def scaled(self) -> Tensor:
        return self.sensitivity.scaled(self.matrix)

    @cached_property
    def whitened(self) -> Tensor:
        return self.sensitivity.stretch_(self.scaled.clone())

    @cached_property
    def squared_error(self) -> float:
        """Whitened, if nothing is stored."""
        return squared_norm(self.whitened)

    def overtakes(self, before: Candidate, last: Candidate) -> bool:
        """Whether a dearer candidate gains more per byte than going on in this way would."""
        dearer = (own for own in self.candidates if own.bytes > last.bytes)
        return any(gain_per_byte(last, own) > gain_per_byte(before, last) for own in dearer)

    @property
    def exact(self) -> Candidate:
        """The cheapest candidate that loses nothing."""
        exact = (own for own in self.candidates[1:] if not own.error)
        return min(exact, key=lambda own: own.bytes)

    @property
    def most_bytes(self) -> float:
        """Nothing larger is worth fitting."""
        return min(self.most_fitted, self.exact.bytes)


class Encoder(ABC):
    """Prices one encoding for a delta, and later builds the candidate that the planner chose."""

    delta_class: ClassVar[type[Delta]]
    # Vectors are too small to be worth approximating.
    takes_vectors: ClassVar[bool] = False
    # Whether its errors are predicted and `encode` does the fitting, whose result is then kept.
    fits_when_chosen: ClassVar[bool] = False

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
