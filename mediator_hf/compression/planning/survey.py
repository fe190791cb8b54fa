"""What is known of a member before any calibration, and the share of the budget that follows."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from mediator_hf.compression.encoders import exact_candidate
from mediator_hf.compression.encoders.encoder import ExpertTensor, is_centre
from mediator_hf.options import BASE_NAME

from .planner import Candidate

# Entries of each tensor from which a distance is estimated.
SAMPLE = 2**16
# Of the bytes of an expert as far from the centre, what the base tends to get.
BASE_SHARE = 0.3


class Survey(NamedTuple):
    """`exact` has the cheapest lossless candidate of each tensor that differs from the centre.

    `distance` is the norm of those differences, as a share of the norm of the centre's tensors.
    """

    exact: dict[str, Candidate]
    distance: float

    @classmethod
    def of(cls, tensors: Iterable[ExpertTensor]) -> Self:
        exact, apart, whole = {}, 0.0, 0.0
        for tensor in tensors:
            own, centre = tensor.checkpoint.read(tensor.name), tensor.read_centre(tensor.name)
            # An adapter's change counts even if it is smaller than that rounding.
            if is_centre(own, centre) and not (tensor.factors and tensor.factors[0].any()):
                continue
            exact[tensor.name] = exact_candidate(tensor)
            # An odd step, so that the sample does not stay in a few columns.
            step = own.numel() // SAMPLE | 1
            own, centre = (each.flatten()[::step].float() for each in (own, centre))
            apart += step * float(own.dist(centre)) ** 2
            whole += step * float(centre.norm()) ** 2
        return cls(exact, (apart / whole) ** 0.5 if whole else 1.0)

    @property
    def exact_bytes(self) -> int:
        return sum(own.bytes for own in self.exact.values())

    @property
    def is_adapter(self) -> bool:
        return any(own.keep for own in self.exact.values())


def adapters_that_fit(
    surveys: Mapping[str, Survey], budget: float, allowed: Callable[[list[str]], bool]
) -> list[str]:
    """Those that, as they are, take no more than an even share of what smaller members leave.

    `allowed` may refuse a set of them for reasons other than size.
    """
    waiting = sorted((m for m in surveys if surveys[m].exact), key=lambda m: surveys[m].exact_bytes)
    kept: list[str] = []
    for member in waiting:
        own, rivals = surveys[member], len(waiting) - len(kept)
        if own.is_adapter and own.exact_bytes * rivals <= budget and allowed([*kept, member]):
            kept.append(member)
            budget -= own.exact_bytes
    return kept


def likely_shares(surveys: Mapping[str, Survey]) -> dict[str, float]:
    """About what the planner will give each member: the root of its distance, against the rest."""
    weights = {
        member: max(own.distance, 1e-6) ** 0.5 * (BASE_SHARE if member == BASE_NAME else 1)
        for member, own in surveys.items()
    }
    return {member: weight / sum(weights.values()) for member, weight in weights.items()}
