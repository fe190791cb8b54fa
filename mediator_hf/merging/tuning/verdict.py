"""Decide from held-out rows whether a mix clearly beats the topic as it was.

benchmarks/tuning_rule.py simulates this rule, to show how often it keeps true and false gains.
"""

from statistics import NormalDist
from typing import NamedTuple

from mediator_hf.repository.report.topic_report import Comparison
from mediator_hf.scoring.scores import Z_95, Interval, Score, difference

# A mix whose loss rises by more than this share, plus these nats a token, has another manner.
DRIFT_SHARE, DRIFT_NATS = 0.1, 0.02
# A fall in loss must be at least this share, and these nats a token, to be worth a mix.
LEAST_SHARE, LEAST_NATS = 0.005, 0.002
# With a clear fall in loss behind it, a mix need only win this many rows for each that it loses,
# and lead by this many rows.
WINS_FOR_A_LOSS, LEAST_LEAD = 1.5, 2


class Results(NamedTuple):
    """One route's `loss` on held-out rows, and its `score` if they have marks."""

    loss: Score
    score: Score | None = None


class Verdict(NamedTuple):
    loss: Comparison
    score: Comparison | None
    is_win: bool

    @property
    def gains(self) -> tuple[float, float]:
        """The gains by which wins are ranked."""
        return self.score.gain.value if self.score else 0.0, self.loss.gain.value


def has_drifted(before: Score, after: Score) -> bool:
    """Return whether a mix predicts the responses so much worse that it must write otherwise."""
    return after.value > (1 + DRIFT_SHARE) * before.value + DRIFT_NATS


def _compared(metric: str, before: Score, after: Score, finalists: int) -> Comparison:
    """Return a paired comparison whose interval holds for whichever of the finalists is best."""
    gain = difference([before], [after]) if metric == "loss" else difference([after], [before])
    widening = NormalDist().inv_cdf(1 - 0.025 / finalists) / Z_95
    low, high = (gain.value + widening * (end - gain.value) for end in (gain.low, gain.high))
    if after.is_share:
        low, high = max(low, -100.0), min(high, 100.0)
    return Comparison(
        metric=metric,
        rows=len(after.rows),
        before=before.value,
        after=after.value,
        gain=Interval(value=gain.value, low=low, high=high),
    )


def _leads(before: Score, after: Score) -> bool:
    changes = [after.rows[key][0] - before.rows[key][0] for key in after.rows]
    won, lost = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    return won >= max(WINS_FOR_A_LOSS * lost, lost + LEAST_LEAD)


def verdict(before: Results, after: Results, metric: str, finalists: int) -> Verdict:
    """Compare one of so many `finalists` with the topic as it was.

    A few dozen marks seldom prove a gain alone, and a loss can fall through style alone. So a mix
    wins if its score is clearly higher, or if its score leads and its loss is clearly lower.
    """
    loss = _compared("loss", before.loss, after.loss, finalists)
    fits_better = loss.gain.low > 0 and loss.gain.value >= max(
        LEAST_NATS, LEAST_SHARE * loss.before
    )
    if before.score is None:
        return Verdict(loss, None, fits_better)
    if after.score is None:
        return Verdict(loss, None, False)
    score = _compared(metric, before.score, after.score, finalists)
    if not score.before and not score.after:
        # Long free text never matches exactly, so such marks cannot decide.
        return Verdict(loss, score, fits_better)
    is_supported = fits_better and _leads(before.score, after.score)
    return Verdict(loss, score, score.gain.low > 0 or is_supported)
