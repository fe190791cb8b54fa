"""The auto recipe, end to end."""

import pytest
import tiny
import torch
from oracles import NAMES, close, ids, load, slow
from routers import beside_router

from mediator_hf import OptionError, Report, merge
from mediator_hf.recipes.auto import Auto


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


@pytest.mark.parametrize("target", [None, "vllm", "llama.cpp"])
@pytest.mark.parametrize("has_budget", [False, True])
def test_a_larger_budget_is_advised_only_where_there_is_one(target, has_budget):
    advice = Auto.remedy_within(target, has_budget).format(name="math")
    assert ("--budget" in advice) == has_budget
    assert ("--centre math" in advice) == (target == "llama.cpp")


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
    experts = {name: pool.experts[name] for name in ("math", "code")}
    merge(base=pool.base, experts=experts, budget=0.4, out=tmp_path / "out")
    model = load(tmp_path / "out")
    assert measured_fidelity(model, pool, "math") > 90
    with pytest.raises(ValueError, match="route="):
        model.generate(ids("12 + 3"), max_new_tokens=1)


def test_equal_experts_become_the_centre_and_the_base_is_kept_as_a_delta(tiny_pool, tmp_path):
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
