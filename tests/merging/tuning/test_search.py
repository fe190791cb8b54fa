import pytest
from hypothesis import given, strategies

from mediator_hf.merging.tuning.search import even_shares


@given(strategies.integers(1, 4096))
def test_the_average_of_any_number_of_experts_sums_to_about_one(count):
    shares = even_shares([f"expert{number}" for number in range(count)], 1.0)
    assert sum(shares.values()) == pytest.approx(1, rel=0.05)
