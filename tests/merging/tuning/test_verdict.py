"""A mix is kept only if it clearly wins, and chance seldom passes for that."""

import numpy as np
import pytest
from scipy import stats

from mediator_hf.merging.tuning.verdict import Results, has_drifted, verdict
from mediator_hf.scoring.scores import Score

NOISE = np.random.default_rng(0).normal(0, 0.02, 50)
NOISE -= NOISE.mean()


def results(losses, right=None):
    loss = Score(rows={str(row): (10 * value, 10) for row, value in enumerate(losses)})
    if right is None:
        return Results(loss)
    marks = {str(row): (100.0 * (row in right), 1.0) for row in range(len(losses))}
    return Results(loss, Score(rows=marks, is_share=True))


@pytest.mark.parametrize(
    ("fall", "right", "is_win"),
    [
        (0.0, range(35), True),  # The score alone is clear.
        (0.03, range(3, 26), True),  # It leads by three rows, and the loss is clearly lower.
        (0.0, range(3, 26), False),
        (0.03, range(6, 27), False),  # A lead of one row in thirteen is chance.
        (0.2, range(20), False),  # Only the style has changed.
        (0.2, range(18), False),
    ],
)
def test_rows_with_marks_are_decided_by_their_score(fall, right, is_win):
    before, after = results(np.ones(50), range(20)), results(1 - fall + NOISE, right)
    assert verdict(before, after, "exact_match", 1).is_win == is_win


def test_marks_that_nobody_gets_leave_it_to_the_loss_and_are_still_shown():
    found = verdict(results(np.ones(50), ()), results(0.9 + NOISE, ()), "exact_match", 1)
    assert found.is_win and (found.score.before, found.score.after) == (0, 0)


def test_a_fall_in_loss_must_be_worth_a_mix():
    assert not verdict(results(np.ones(50)), results(0.999 + NOISE / 100), "loss", 1).is_win


def test_a_mix_that_writes_otherwise_is_not_marked_and_cannot_win():
    before, after = results(np.ones(50), range(20)), results(1.2 + NOISE)
    assert has_drifted(before.loss, after.loss)
    assert not has_drifted(before.loss, results(1.05 + NOISE).loss)
    assert not verdict(before, after, "exact_match", 1).is_win


@pytest.mark.parametrize("finalists", [1, 2])
def test_the_interval_is_that_of_a_paired_t_test_for_the_best_finalist(finalists):
    before, after = np.ones(50), 0.99 + NOISE
    gain = verdict(results(before), results(after), "loss", finalists).loss.gain
    low, high = stats.ttest_rel(before, after).confidence_interval(1 - 0.05 / finalists)
    assert (gain.low, gain.value, gain.high) == pytest.approx((low, 0.01, high), abs=6e-4)


def test_a_widened_interval_stays_within_what_a_score_can_gain():
    worst, best = results(np.ones(20), ()), results(np.ones(20), range(18))
    assert verdict(worst, best, "exact_match", 2).score.gain.high == 100
    assert verdict(best, worst, "exact_match", 2).score.gain.low == -100


def test_noise_seldom_wins():
    draws = np.random.default_rng(1).normal(1, 0.1, (100, 2, 20))
    wins = sum(verdict(results(a), results(b), "loss", 1).is_win for a, b in draws)
    assert wins <= 6
