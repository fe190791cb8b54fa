"""Compare an expert with the centre before any calibration, and guess its share of the budget."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

from mediator_hf.compression.encoders import exact_candidate
from mediator_hf.compression.encoders.encoder import ExpertTensor
from mediator_hf.options import BASE_NAME

from .planner import Candidate

# The base tends to get this share of the bytes of an expert that lies as far from the centre.
BASE_SHARE = 0.3


class Survey(NamedTuple):
    """This says where and how far an expert differs from the centre.

    `exact` has the cheapest lossless candidate of each tensor that differs. `distance` is the norm
    of those differences, as a share of the norm of the centre's tensors.
    """

    exact: dict[str, Candidate]
    distance: float

    @classmethod
    def of(cls, tensors: Iterable[ExpertTensor]) -> Self:
        exact, apart, whole = {}, 0.0, 0.0
        for tensor in tensors:
            if (squared_distance := tensor.squared_distance()) is not None:
                exact[tensor.name] = exact_candidate(tensor)
                apart += squared_distance
                whole += tensor.centre.facts(tensor.name).squared_norm
        return cls(exact, (apart / whole) ** 0.5 if whole else 1.0)

    @property
    def exact_bytes(self) -> int:
        return sum(candidate.bytes for candidate in self.exact.values())

    @property
    def is_adapter(self) -> bool:
        return any(candidate.keep for candidate in self.exact.values())


def adapters_that_fit(
    surveys: Mapping[str, Survey], budget: float, allowed: Callable[[list[str]], bool]
) -> list[str]:
    """Return the adapters that fit the budget uncompressed.

    Going from the smallest up, each may take an even share of the bytes that are left. `allowed`
    may refuse a set of them for reasons other than size. It must allow any part of a set that
    it allows.
    """
    sizes = {name: survey.exact_bytes for name, survey in surveys.items() if survey.exact}
    adapters = [name for name in sorted(sizes, key=sizes.__getitem__) if surveys[name].is_adapter]
    allows_all = bool(adapters) and allowed(adapters)
    kept: list[str] = []
    for name in adapters:
        rivals = len(sizes) - len(kept)
        if sizes[name] * rivals <= budget and (allows_all or allowed([*kept, name])):
            kept.append(name)
            budget -= sizes[name]
    return kept


def likely_shares(surveys: Mapping[str, Survey]) -> dict[str, float]:
    """Guess each expert's share of the budget, in proportion to the root of its distance."""
    weights = {
        name: max(survey.distance, 1e-6) ** 0.5 * (BASE_SHARE if name == BASE_NAME else 1)
        for name, survey in surveys.items()
    }
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}
