"""The auto recipe, end to end and part by part."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import NAMES, close, ids, load, slow
from routers import beside_router

from mediator_hf import OptionError, Report, merge
from mediator_hf.compression.calibration.moments import SecondMoment
from mediator_hf.compression.calibration.sensitivity import KroneckerFactor, Sensitivity
from mediator_hf.compression.centres import centre_mix
from mediator_hf.compression.encoders.encoder import Pricing
from mediator_hf.compression.encoders.grid import fit_grid, predicted_errors
from mediator_hf.compression.encoders.int4 import LowRankFit, leading_components
from mediator_hf.compression.planning.rescaling import fit_correction


def report_of(folder):
    return Report.model_validate_json((folder / "report.json").read_text())


def divergence(teacher, student):
    teacher, student = teacher.log_softmax(-1), student.log_softmax(-1)
    return (teacher.exp() * (teacher - student)).sum()


@torch.no_grad()
def measured_fidelity(model, pool, name):
    rows = [ids(text) for text in tiny.prompts(name, 6, seed=5)]
    expert, base = load(pool.experts[name]), load(pool.base)
    lost = sum(divergence(expert(x).logits, model(x, route=name).logits) for x in rows)
    return 100 * (1 - lost / sum(divergence(expert(x).logits, base(x).logits) for x in rows))


@pytest.mark.parametrize("family", ["llama", slow("gpt2"), "mixtral"])
def test_every_expert_is_kept_and_the_report_says_so(tiny_merge, tiny_pool, family):
    folder = tiny_merge("auto", family, budget=beside_router(0.4), calibration_tokens=512)
    model = load(folder)
    for entry in report_of(folder).experts:
        assert measured_fidelity(model, tiny_pool(family), entry.name) > 93
        assert entry.fidelity > 93


@pytest.mark.parametrize("share", [0.05, 0.1])
def test_files_stay_within_a_tight_budget_and_use_it(tiny_merge, tiny_pool, share):
    budget = beside_router(share)
    folder = tiny_merge("auto", budget=budget)
    one_model = sum(p.nbytes for p in load(tiny_pool("llama").base).parameters())
    on_disk = sum(path.stat().st_size for path in folder.glob("*.safetensors*"))
    assert 1 + budget - share < on_disk / one_model <= 1 + budget


def test_a_starved_expert_is_named_in_the_report(tiny_merge):
    warnings = report_of(tiny_merge("auto", budget=beside_router(0.05))).warnings
    assert any("larger --budget" in text and text.startswith(NAMES) for text in warnings)


def test_bytes_that_buy_nothing_are_left(tiny_merge):
    assert report_of(tiny_merge("auto", budget=3.0)).size < 2


def test_a_budget_too_small_for_the_router_is_refused(tiny_pool, tmp_path):
    pool = tiny_pool("llama")
    with pytest.raises(OptionError, match=r"too little for the router.*use at least"):
        merge(**vars(pool), budget=0.01, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_same_inputs_give_the_same_files(tiny_pool, tmp_path):
    # With bare prompts, so that the experts write the responses.
    options = {"budget": beside_router(0.1), "calibration_tokens": 128}
    for seed, out in enumerate(("first", "second")):
        torch.manual_seed(seed)
        merge(**vars(tiny_pool("llama")), **options, out=tmp_path / out)
    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes(), path.name


def test_with_no_prompts_the_merge_works_and_generation_asks_for_a_route(tiny_pool, tmp_path):
    pool = tiny_pool("llama")
    merge(base=pool.base, experts=pool.experts, budget=0.5, out=tmp_path / "out")
    model = load(tmp_path / "out")
    assert measured_fidelity(model, pool, "math") > 90
    with pytest.raises(ValueError, match="route="):
        model.generate(ids("12 + 3"), max_new_tokens=1)


def test_twins_become_the_centre_and_the_base_is_kept_as_a_delta(tiny_pool, tmp_path):
    pool, prompt = tiny_pool("llama"), ids("Hello there, how are you?")
    report = merge(
        base=pool.base,
        experts=dict.fromkeys(("one", "two"), pool.experts["math"]),
        prompts=dict.fromkeys(("one", "two"), pool.prompts["math"]),
        budget=0.3,
        calibration_tokens=256,
        out=tmp_path / "out",
    )
    model, expert, base = load(tmp_path / "out"), load(pool.experts["math"]), load(pool.base)
    close(model(prompt, route="two").logits, expert(prompt).logits)
    missed = divergence(base(prompt).logits, model(prompt, route="base").logits)
    assert missed < 0.1 * divergence(base(prompt).logits, expert(prompt).logits)
    assert any("one and two are hard to tell apart" in text for text in report.warnings)


def test_a_heavy_expert_does_not_pull_the_centre():
    generator = torch.Generator().manual_seed(0)
    shared = torch.randn(500, generator=generator)
    light = [shared + 0.05 * torch.randn(500, generator=generator) for _ in range(3)]
    vectors = [*light, 30 * torch.randn(500, generator=generator)]
    mix = torch.tensor(centre_mix(vectors, "auto", base_is_member=True))
    assert (mix[1:] @ torch.stack(vectors) - shared).norm() < 0.1 * shared.norm()


@pytest.mark.parametrize(("likeness", "stays"), [(0.3, True), (10, False)])
def test_beside_an_adapter_the_centre_leaves_the_base_only_for_fine_tunes_much_alike(
    likeness, stays
):
    shared, *own = torch.randn(4, 500, generator=torch.Generator().manual_seed(0))
    vectors = [*(likeness * shared + each for each in own), torch.zeros(500)]
    median = centre_mix(vectors, "median", base_is_member=True, has_adapters=True)
    assert median[0] < 1
    found = centre_mix(vectors, "auto", base_is_member=True, has_adapters=True)
    assert found == ([1, 0, 0, 0, 0] if stays else median)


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
    """The share of the delta's cost that a fitted grid leaves, and the share that was predicted."""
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
    found = [grid_errors(delta, Sensitivity(*own, 1.0), bits) for own in sides]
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
