"""Define what an encoder is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.compression.calibration.sensitivity import Sensitivity, as_matrix, squared_norm
from mediator_hf.compression.finished_centre import FinishedCentre, is_centre, sampled
from mediator_hf.compression.planning.planner import Candidate, gain_per_byte
from mediator_hf.compression.planning.rescaling import ScaleCorrection
from mediator_hf.job.context import Job
from mediator_hf.runtime.deltas import Delta

# One buffer adds at most this to a safetensors header, the index and the config.
ENTRY_BYTES = 200
# A further 1% of the model's size must buy an expert this many points of fidelity.
LEAST_GAIN = 0.03

DeltaClass = Callable[[torch.Size, int, torch.dtype], Delta]


def module_bytes(module: torch.nn.Module | None) -> int:
    """Return the bytes of a budget that a module's buffers take."""
    return sum(buffer.nbytes + ENTRY_BYTES for buffer in module.buffers()) if module else 0


@lru_cache(4096)
def stored_bytes(kind: DeltaClass, shape: torch.Size, size: int, dtype: torch.dtype) -> int:
    """Return the bytes of a budget that a delta of this class, shape and size would take."""
    with torch.device("meta"):
        return module_bytes(kind(shape, size, dtype))


def linear_cost(kind: DeltaClass, shape: torch.Size, dtype: torch.dtype) -> tuple[int, int]:
    """Return an encoding's bytes at size 0, and its bytes for each further unit of size."""
    fixed, first = (stored_bytes(kind, shape, size, dtype) for size in (0, 1))
    return fixed, first - fixed


@dataclass
class ExpertTensor:
    """This gives one tensor of one expert beside the centre's, and reads each only on demand."""

    job: Job
    checkpoint: Checkpoint
    name: str
    centre: FinishedCentre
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
        """Return the expert's tensor less the centre's, in fp32 on the job's device."""
        weight = self.checkpoint.read(self.name).to(self.job.device, torch.float32, copy=True)
        return weight.sub_(self.centre.read(self.name).to(self.job.device))

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor] | None:
        """Return an adapter's factors, which are the delta only where the centre is the base."""
        factors = self.checkpoint.factors(self.name)
        return factors if factors and self.centre.facts(self.name).is_base else None

    def squared_distance(self) -> float | None:
        """Return about the squared norm of the difference, or None if it needs no delta.

        Neither tensor is read if the difference is known from how the expert was made.
        """
        if self.factors:
            # An adapter's change counts even if it is smaller than the centre's rounding.
            left, right = self.factors
            return max(0.0, float(((left.T @ left) * (right @ right.T)).sum())) or None
        if self.checkpoint.inherits(self.name) and self.centre.facts(self.name).is_base:
            return None
        weight, centre = self.checkpoint.read(self.name), self.centre.read(self.name)
        if is_centre(weight, centre):
            return None
        return float(sampled(weight).dist(sampled(centre))) ** 2


@dataclass
class Pricing:
    """This is the state of the search for the ways to store one delta.

    `candidates` are those found so far. The first stores nothing, and has the delta's whole error.
    No low-rank factors are fitted past `most_fitted` bytes, nor past `max_rank`, nor once a further
    1% of the tensor's bytes would remove less than `least_gain` percent of its squared error.
    """

    tensor: ExpertTensor
    most_fitted: float
    least_gain: float = LEAST_GAIN
    max_rank: int | None = None
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def sensitivity(self) -> Sensitivity:
        return self.tensor.sensitivity

    @cached_property
    def matrix(self) -> Tensor:
        """Return the delta as [rows, columns]. `scaled` and `whitened` have this shape too."""
        return as_matrix(self.tensor.difference())

    @cached_property
    def scaled(self) -> Tensor:
        return self.sensitivity.scaled(self.matrix)

    @cached_property
    def whitened(self) -> Tensor:
        return self.sensitivity.stretch_(self.scaled.clone())

    @cached_property
    def squared_error(self) -> float:
        """Return the whitened squared error of storing nothing."""
        return squared_norm(self.whitened)

    def overtakes(self, before: Candidate, last: Candidate) -> bool:
        """Return whether a dearer candidate gains more per byte than the step to `last` did."""
        dearer = (candidate for candidate in self.candidates if candidate.bytes > last.bytes)
        return any(
            gain_per_byte(last, candidate) > gain_per_byte(before, last) for candidate in dearer
        )

    @property
    def exact(self) -> Candidate:
        """Return the cheapest candidate that loses nothing."""
        exact = (candidate for candidate in self.candidates[1:] if not candidate.error)
        return min(exact, key=lambda candidate: candidate.bytes)

    @property
    def most_bytes(self) -> float:
        """Return the size beyond which nothing is worth fitting."""
        return min(self.most_fitted, self.exact.bytes)


class Encoder(ABC):
    """An encoder prices one encoding for a delta, and later builds the chosen candidate."""

    delta_class: ClassVar[type[Delta]]
    # Vectors are too small to be worth approximating.
    takes_vectors: ClassVar[bool] = False
    # If this is set, errors are only predicted. `encode` does the fitting, and its result is kept.
    fits_when_chosen: ClassVar[bool] = False

    @abstractmethod
    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        """Yield the ways in which this encoding can store the delta.

        Whatever is put in `fitted` waits on disk, and is given to `encode`.
        """

    @abstractmethod
    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        """Build the delta that one of this encoder's candidates stands for."""

    def corrected(self, delta: Delta, correction: ScaleCorrection) -> Delta:
        """Return the delta scaled up, if the encoding shrinks what it stores."""
        return delta
