"""Scores with 95% intervals. Each is a ratio of sums over rows, so one bootstrap serves all."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, computed_field

from mediator_hf.runtime.errors import DataError

RESAMPLES, PIECES = 2000, 10
Z_95 = 1.959964


class Interval(BaseModel):
    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


class Score(BaseModel):
    """`rows` maps each row's id to its numerator and denominator."""

    rows: dict[str, tuple[float, float]] = {}
    is_share: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def interval(self) -> Interval:
        return mean([self])

    @property
    def value(self) -> float:
        above, below = np.sum(list(self.rows.values()), 0)
        return float(above / below)


def wilson(right: int, count: int) -> Interval:
    """In percent. A bootstrap would claim certainty where every row is wrong."""
    share, pull = right / count, Z_95**2 / count
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Interval(
        value=100 * share, low=max(0, 100 * (middle - reach)), high=min(100, 100 * (middle + reach))
    )


def _resampled_mean(scores: Sequence[Score]) -> NDArray[np.float64]:
    """The value, then its resamples. The same rows get the same draws, which makes them paired."""
    generator, ratios = np.random.default_rng(0), []
    for score in scores:
        rows = np.array([score.rows[key] for key in sorted(score.rows)])
        # In pieces, so that a large task does not hold all its draws at once.
        shape = (RESAMPLES // PIECES, len(rows))
        drawn = (rows[generator.integers(len(rows), size=shape)].sum(1) for _ in range(PIECES))
        sums = np.vstack([rows.sum(0), *drawn])
        ratios.append(sums[:, 0] / sums[:, 1])
    return np.mean(ratios, 0)


def _percentiles(values: NDArray[np.float64]) -> Interval:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return Interval(value=values[0], low=low, high=high)


def mean(scores: Sequence[Score]) -> Interval:
    """The mean over tasks, each resampled by its own rows."""
    shares = all(score.is_share for score in scores)
    marks = [above > 0 for score in scores for above, _ in score.rows.values()]
    if shares and (len(scores) == 1 or len(set(marks)) == 1):
        return wilson(sum(marks), len(marks))
    return _percentiles(_resampled_mean(scores))


def difference(first: Sequence[Score], second: Sequence[Score]) -> Interval:
    """mean(first) - mean(second), for two models on the same rows of the same tasks."""
    if [score.rows.keys() for score in first] != [score.rows.keys() for score in second]:
        raise DataError("a paired difference needs both models scored on the same rows")
    return _percentiles(_resampled_mean(first) - _resampled_mean(second))
