"""Every interval holds its estimate, and a paired one covers the true difference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf import DataError
from mediator_hf.scoring.scores import Score, difference, mean, wilson


def scores(tasks, is_share=True):
    return [
        Score(rows={str(at): (100 * value, 1) for at, value in enumerate(rows)}, is_share=is_share)
        for rows in tasks
    ]


def test_tasks_of_one_size_have_the_interval_of_their_rows_together():
    split = difference(scores([[1] * 5] * 6), scores([[0] * 5] * 6))
    whole = difference(scores([[1] * 30]), scores([[0] * 30]))
    assert (split.value, split.low, split.high) == pytest.approx((100, whole.low, 100))


PAIRS = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=9)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(PAIRS, min_size=1, max_size=4), st.integers(1, 3), st.booleans())
def test_an_interval_holds_its_estimate(tasks, repeats, is_share):
    first, second = (
        scores([[pair[side] for pair in rows] for rows in tasks * repeats], is_share)
        for side in (0, 1)
    )
    for interval in (mean(first), difference(first, second)):
        assert interval.low <= interval.value <= interval.high


def test_many_small_tasks_cover_the_true_difference():
    draws = np.random.default_rng(0).random((200, 2, 12, 4))
    intervals = [difference(scores(first < 0.9), scores(second < 0.2)) for first, second in draws]
    assert sum(interval.low <= 70 <= interval.high for interval in intervals) >= 0.88 * len(draws)


def test_intervals_match_their_textbook_values():
    assert (wilson(0, 10).low, wilson(0, 10).high) == pytest.approx((0, 27.75), abs=0.01)
    assert (wilson(81, 263).low, wilson(81, 263).high) == pytest.approx((25.53, 36.62), abs=0.01)
    values = torch.randn(400, generator=torch.Generator().manual_seed(0))
    first, second = (
        Score(rows={str(row): (value + shift, 1) for row, value in enumerate(values.tolist())})
        for shift in (0.01, 0)
    )
    interval = mean([first])
    assert interval.high - interval.low == pytest.approx(3.92 * float(values.std()) / 20, rel=0.1)
    # The two intervals overlap almost wholly, yet every row favours the first.
    paired = difference([first], [second])
    assert (paired.low, paired.high) == pytest.approx((0.01, 0.01)) and paired.excludes_zero
    with pytest.raises(DataError, match="same rows"):
        difference([first], [Score(rows={"0": (1, 1)})])


def test_intervals_of_few_rows_cover_the_truth():
    samples = torch.randn(400, 5, generator=torch.Generator().manual_seed(0)).tolist()
    scores = [Score(rows={str(at): (x, 1) for at, x in enumerate(sample)}) for sample in samples]
    # A plain percentile bootstrap misses about 16% of the time.
    assert 0.02 < sum(mean([score]).excludes_zero for score in scores) / 400 < 0.09


def test_a_few_more_right_answers_are_no_win():
    def right(count):
        return [Score(rows={str(at): (100 * (at < count), 1) for at in range(12)}, is_share=True)]

    assert mean(right(4)).high == pytest.approx(wilson(4, 12).high)
    assert difference(right(0), right(0)).high == pytest.approx(19.8, abs=0.1)
    assert difference(right(4), right(0)).value == pytest.approx(100 / 3)
    assert not difference(right(4), right(0)).excludes_zero
    assert difference(right(8), right(0)).excludes_zero


def test_one_row_is_no_evidence_of_a_difference():
    first, second = (Score(rows={"only": (value, 1.0)}) for value in (1.0, 2.0))
    assert difference([first], [second]).value == -1
    assert not difference([first], [second]).excludes_zero
    assert Score.model_validate_json(first.model_dump_json()) == first
