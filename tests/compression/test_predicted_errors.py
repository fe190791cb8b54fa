"""Fitted deltas have the errors that the planner was promised."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf.compression.calibration.moments import SecondMoment
from mediator_hf.compression.calibration.sensitivity import KroneckerFactor, Sensitivity
from mediator_hf.compression.encoders.encoder import Pricing
from mediator_hf.compression.encoders.grid import fit_grid, predicted_errors
from mediator_hf.compression.encoders.int4 import LowRankFit, leading_components
from mediator_hf.compression.planning.rescaling import fit_correction


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(2, 70), st.integers(2, 70), st.booleans(), st.integers(0, 99))
def test_every_prefix_of_a_low_rank_fit_has_the_error_it_promises(height, width, correlated, seed):
    generator = torch.Generator().manual_seed(seed)

    def side(size):
        seen = torch.randn(40, size, generator=generator) * torch.rand(size, generator=generator)
        return KroneckerFactor.of(SecondMoment.of(seen, torch.ones(40), correlated), 12)

    delta = torch.randn(height, width, generator=generator)
    sensitivity = Sensitivity(side(height), side(width), 1.0)
    fit = LowRankFit(delta.shape, sensitivity.whiten(delta), sensitivity, seed)
    fit.grow(100), fit.grow(100)
    for rank in (1, fit.rank // 2, fit.rank):
        missed = delta - leading_components(delta.shape, rank, fit.delta().state_dict()).dense(
            delta
        )
        actual = float(sensitivity.whiten(missed).square().sum())
        assert actual == pytest.approx(fit.errors[rank], abs=1e-3 * fit.errors[0])
    assert fit.errors[-1] < 0.6 * fit.errors[0]


def grid_errors(delta, sensitivity, bits):
    """Return the share of the delta's cost that a fitted grid leaves, and the predicted share."""
    missed = delta - fit_grid(delta, sensitivity, bits).dense(delta)
    tensor = SimpleNamespace(sensitivity=sensitivity, difference=lambda: delta)
    whole = float(sensitivity.whiten(delta).float().square().sum())
    actual = float(sensitivity.whiten(missed).float().square().sum())
    return actual / whole, predicted_errors(Pricing(tensor, 0))[bits] / whole


# Max's figures for the best even quantiser of a Gaussian. The larger matrix is fitted in bfloat16.
@pytest.mark.parametrize(("bits", "best_scalar_error"), [(1, 0.363), (2, 0.119), (4, 0.0115)])
@pytest.mark.parametrize("height", [50, 300])
def test_a_grid_uses_each_correlated_side_and_has_about_the_predicted_error(
    bits, best_scalar_error, height
):
    generator = torch.Generator().manual_seed(0)
    delta = torch.randn(height, 301, generator=generator)

    def side(size):
        seen = torch.randn(400, 8, generator=generator) @ torch.randn(8, size, generator=generator)
        return KroneckerFactor.of(SecondMoment.of(seen / seen.std(0), torch.ones(400)), 16)

    rows, columns = KroneckerFactor.even(height), KroneckerFactor.even(301)
    sides = [(rows, columns), (rows, side(301)), (side(height), side(301))]
    found = [grid_errors(delta, Sensitivity(*pair, 1.0), bits) for pair in sides]
    (plain, _), (one_side, _), (both, _) = found
    assert plain == pytest.approx(best_scalar_error, rel=0.1)
    assert both < 0.8 * one_side and one_side < 0.4 * plain
    # Two sides this strongly correlated are beyond a few iterations, and beyond real layers.
    assert all(0.8 < actual / predicted < 1.3 for actual, predicted in found[:2]), found


def test_a_grid_of_a_mostly_unchanged_tensor_is_not_predicted_to_be_good():
    generator = torch.Generator().manual_seed(0)
    delta = torch.randn(64, 200, generator=generator)
    delta *= torch.rand(64, 200, generator=generator) < 0.1
    actual, predicted = grid_errors(delta, Sensitivity.even(delta.shape), 1)
    assert actual > 0.8 and predicted == pytest.approx(actual, rel=0.05)


def test_the_scale_correction_finds_a_known_shrinkage():
    generator = torch.Generator().manual_seed(0)
    start, level, ramp = torch.randn(3, 100, 50, generator=generator)
    teacher = start + 0.15 * level + 0.05 * ramp
    boost, _ = fit_correction(teacher, lambda boost: start + boost[0] * level + boost[1] * ramp)
    assert boost == pytest.approx((0.15, 0.05), abs=0.015)
