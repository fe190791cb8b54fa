"""A router's logits become weights that the best expert leads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf.runtime.conversation_routing import SMALLEST_SHARE, blend, blend_towards_fallback
from mediator_hf.runtime.gaussian_router import trimmed_blend

SEEDED = settings(max_examples=40, deadline=None, derandomize=True)


@SEEDED
@given(
    st.lists(st.floats(-50, 50), min_size=1, max_size=30),
    st.floats(-50, 50),
    st.integers(1, 30),
    st.floats(0.01, 99),
)
def test_a_blend_is_led_by_the_best_and_leaves_out_weak_experts(logits, floor, top_k, temperature):
    logits = torch.tensor(logits)
    weights = blend(logits, floor, top_k, temperature)
    assert float(weights.sum()) == pytest.approx(1, abs=1e-5)
    assert 1 <= (weights > 0).sum() <= top_k
    assert logits[weights.argmax()] == pytest.approx(float(logits.max()), abs=1e-3)
    assert ((logits <= floor) & (weights > 0)).sum() <= 1
    assert weights[weights > 0].min() >= SMALLEST_SHARE * 2 / max(2, top_k) - 1e-6


@pytest.mark.parametrize(
    ("fallback", "margin", "expected"),
    [
        ([0.5, 0.5, 0.0], 9.0, [1.0, 0.0, 0.0]),
        ([0.5, 0.5, 0.0], 2.0, [0.75, 0.25, 0.0]),
        ([0.0, 0.0, 1.0], 2.0, [1.0, 0.0, 0.0]),
        ([0.0, 0.5, 0.5], 2.0, [1.0, 0.0, 0.0]),
    ],
)
def test_only_an_expert_of_the_fallbacks_blend_is_moved_towards_it(fallback, margin, expected):
    assert (
        blend_towards_fallback(torch.eye(3)[0], torch.tensor(fallback), margin, 4.0).tolist()
        == expected
    )


@SEEDED
@given(
    st.lists(st.floats(-50, 50), min_size=1, max_size=30), st.integers(1, 30), st.floats(0.01, 99)
)
def test_a_trimmed_blend_is_a_distribution_led_by_the_best(logits, top_k, temperature):
    logits = torch.tensor([logits])
    weights = trimmed_blend(logits, top_k, temperature)[0]
    assert float(weights.sum()) == pytest.approx(1, abs=1e-5)
    assert 1 <= (weights > 0).sum() <= top_k
    assert logits[0][weights > 0].max() == logits.max()
