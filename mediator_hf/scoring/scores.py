"""Give scores their 95% intervals. Each score is a ratio of two sums over rows."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, computed_field, model_validator

from mediator_hf.runtime.errors import DataError

RESAMPLES, PIECES = 2000, 10
Z_95 = 1.959964


class Interval(BaseModel):
    """This is an estimate, with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @model_validator(mode="after")
    def _holds_its_value(self) -> Self:
        """Widen the interval if rounding or very skewed resamples left the estimate outside it."""
        self.low, self.high = min(self.low, self.value), max(self.high, self.value)
        return self

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


class Score(BaseModel):
    """A score keeps each row's numerator and denominator. It `is_share` if they mark answers."""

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


def wilson(right: float, count: float) -> Interval:
    """Return Wilson's interval in percent. A bootstrap would claim certainty if all rows agreed."""
    share, pull = right / count, Z_95**2 / count
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * max(0, 1 - share) + pull**2 / 4) / (1 + pull)
    return Interval(
        value=100 * share, low=max(0, 100 * (middle - reach)), high=min(100, 100 * (middle + reach))
    )


def paired_shares(first: Sequence[Score], second: Sequence[Score]) -> Interval:
    """Return Bonett and Price's interval, averaged over tasks. It needs no disagreement.

    Their method adds one win and one loss. The tasks share those two, since a pair for each task
    would pull the interval ever further from the estimate as more tasks narrow it.
    """
    gaps, middles, variances = [], [], []
    added = 1 / len(first)
    for ours, theirs in zip(first, second, strict=True):
        signs = [np.sign(ours.rows[key][0] - theirs.rows[key][0]) for key in ours.rows]
        count = len(signs) + 2 * added
        wins, losses = ((signs.count(sign) + added) / count for sign in (1, -1))
        gaps.append(100 * fmean(signs))
        middles.append(100 * (wins - losses))
        variances.append((wins + losses - (wins - losses) ** 2) / count)
    middle, reach = fmean(middles), 100 * Z_95 * math.sqrt(sum(variances)) / len(first)
    return Interval(value=fmean(gaps), low=max(-100, middle - reach), high=min(100, middle + reach))


def _widening(freedom: int) -> float:
    """Return Student's t over the normal quantile, by the first terms of its series."""
    return 1 + (Z_95**2 + 1) / (4 * freedom) + (5 * Z_95**4 + 16 * Z_95**2 + 3) / (96 * freedom**2)


def _resampled_mean(scores: Sequence[Score]) -> NDArray[np.float64]:
    """Return the mean, and then its resamples. Equal rows get equal draws, which pairs them."""
    generator, ratios = np.random.default_rng(0), []
    freedom = max(1, sum(len(score.rows) - 1 for score in scores))
    for score in scores:
        rows = np.array([score.rows[key] for key in sorted(score.rows)])
        # They are drawn in pieces, so that a large task does not hold all its draws at once.
        shape = (RESAMPLES // PIECES, len(rows))
        drawn = (rows[generator.integers(len(rows), size=shape)].sum(1) for _ in range(PIECES))
        above, below = np.vstack([rows.sum(0), *drawn]).T
        # With few rows, resamples vary less than fresh samples would.
        spread = _widening(freedom) * math.sqrt(len(rows) / max(1, len(rows) - 1))
        ratios.append(score.value + spread * (above / below - score.value))
    return np.mean(ratios, 0)


def _percentiles(values: NDArray[np.float64], scores: Sequence[Score]) -> Interval:
    if any(len(score.rows) < 2 for score in scores):
        # One row says nothing of how rows vary.
        return Interval(value=values[0], low=-math.inf, high=math.inf)
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return Interval(value=values[0], low=low, high=high)


def mean(scores: Sequence[Score]) -> Interval:
    """Return the mean over tasks, each resampled by its own rows."""
    if not all(score.is_share for score in scores):
        return _percentiles(_resampled_mean(scores), scores)
    # A plain share of this many rows would vary as much as this mean does.
    count = len(scores) ** 2 / sum(1 / len(score.rows) for score in scores)
    return wilson(fmean(score.value for score in scores) / 100 * count, count)


def difference(first: Sequence[Score], second: Sequence[Score]) -> Interval:
    """Return mean(first) - mean(second), for two models on the same rows of the same tasks."""
    if [score.rows.keys() for score in first] != [score.rows.keys() for score in second]:
        raise DataError("a paired difference needs both models scored on the same rows")
    if all(score.is_share for score in first):
        return paired_shares(first, second)
    return _percentiles(_resampled_mean(first) - _resampled_mean(second), first)
