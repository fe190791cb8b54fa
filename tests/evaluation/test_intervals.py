"""Every interval holds its estimate, and a paired one covers the true difference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf.evaluation.scores import Score, difference, mean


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
