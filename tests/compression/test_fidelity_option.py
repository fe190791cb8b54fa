"""A merge that is asked for a fidelity in place of a size reaches it, in about the fewest bytes."""

from itertools import groupby

import pytest
import tiny
import torch
from oracles import QUICK, ids, load, slow
from routers import beside_router, recipe_of
from torch.nn.functional import kl_div

from mediator_hf import OptionError, add, inspect, merge, remove
from mediator_hf.compression.planning import fidelity_search
from mediator_hf.options import load_options
from mediator_hf.progress import Progress
from mediator_hf.recipes.auto import Auto


def answered(name):
    return [{"prompt": text[:4], "response": text[4:]} for text in tiny.prompts(name, 160)]


@pytest.fixture(scope="module")
def options(shallow_pool):
    pool = shallow_pool("llama")
    inputs = {"base": pool.base, "centre": "base", "experts": {"math": pool.experts["math"]}}
    return inputs | {"prompts": {"math": answered("math")}, "calibration_tokens": 1024}


@pytest.fixture(scope="module")
def at_95(options, tmp_path_factory):
    merge(**options, fidelity=95, out=(out := tmp_path_factory.mktemp("fidelity") / "out"))
    return out


@torch.no_grad()
def on_new_prompts(folder, pool, name="math"):
    model, expert, base, sums = load(folder), load(pool.experts[name]), load(pool.base), [0, 0]
    for row in map(ids, tiny.prompts(name, 30, seed=5)):
        wanted = expert(row).logits[0, 3:].log_softmax(-1)
        for index, logits in enumerate([model(row, route=name).logits, base(row).logits]):
            sums[index] += kl_div(
                logits[0, 3:].log_softmax(-1), wanted, reduction="sum", log_target=True
            )
    return 100 * float(1 - sums[0] / sums[1])


def warnings_of(report):
    """Leave out that an expert is general, as prompts of four random characters may make it."""
    off_topic = [note.text for note in report.find("takes_off_topic")]
    return [warning for warning in report.warnings if warning not in off_topic]


def test_the_merge_reaches_the_fidelity_and_a_smaller_one_does_not(
    options, at_95, shallow_pool, tmp_path, no_self_check
):
    report, pool = inspect(at_95), shallow_pool("llama")
    assert 95 <= on_new_prompts(at_95, pool) < 98
    assert not warnings_of(report)
    assert recipe_of(at_95)["fidelity"] == 95 and "budget" not in recipe_of(at_95)
    ceiling = report.size - 1 - 0.3 * report.experts[0].bytes / report.model_bytes
    starved = merge(**options, fidelity=95, budget=ceiling, out=tmp_path / "out")
    assert starved.size <= 1 + ceiling and on_new_prompts(tmp_path / "out", pool) < 95
    [warning] = warnings_of(starved)
    assert "where 95 was asked for. It needs a larger --budget." in warning


@pytest.mark.parametrize("first_share", [1.0, 0.002], ids=["priced once", "priced again"])
def test_the_bar_moves_while_the_search_tries_its_sizes(
    options, first_share, tmp_path, monkeypatch, no_self_check
):
    reach, moving = Progress.reach, []

    def record(progress, done):
        if done > progress.done + 1e-9:
            moving.append(progress.title)
        reach(progress, done)

    monkeypatch.setattr(Progress, "reach", record)
    monkeypatch.setattr(fidelity_search, "FIRST_SHARE", first_share)
    few = {"prompts": {"math": answered("math")[:12]}, **QUICK}
    merge(**options | few, fidelity=90, out=tmp_path / "out")
    titles = [title for title, _ in groupby(moving)]
    assert titles.count("Calibrating math") == 1 and "Trying the deltas of math" in titles


@pytest.mark.parametrize("target", [None, "llama.cpp"])
def test_a_larger_budget_is_advised_only_if_there_is_one(options, target):
    def remedy(**more):
        return Auto.remedy_for(load_options(**options, fidelity=95, target=target, **more))

    assert "larger --budget" in remedy(budget=0.1) and "--budget" not in remedy()
    assert ("--centre {name}" if target else "More prompts") in remedy()


@pytest.mark.parametrize("wanted", [slow(99.9), slow(60)])
def test_the_default_budget_is_no_limit(options, at_95, shallow_pool, tmp_path, wanted):
    report = merge(**options, fidelity=wanted, out=tmp_path / "out")
    assert 100 - on_new_prompts(tmp_path / "out", shallow_pool("llama")) < 1.1 * (100 - wanted)
    assert (report.experts[0].bytes > inspect(at_95).experts[0].bytes) == (wanted > 95)


@pytest.mark.slow
def test_an_added_expert_gets_the_same_fidelity(at_95, shallow_pool, tmp_path):
    pool = shallow_pool("llama")
    new = {"expert": "code", "source": pool.experts["code"], "prompts": answered("code")}
    add(at_95, **new, base=pool.base, out=tmp_path / "more")
    assert 94.5 <= on_new_prompts(tmp_path / "more", pool, "code") < 98
    remove(tmp_path / "more", expert="code", out=tmp_path / "fewer")
    assert recipe_of(tmp_path / "fewer") == recipe_of(at_95)


@pytest.mark.slow
def test_an_expert_that_is_added_with_a_budget_is_not_held_to_the_fidelity(
    at_95, shallow_pool, tmp_path
):
    pool = shallow_pool("llama")
    new = {"expert": "code", "source": pool.experts["code"], "prompts": answered("code")}
    report = add(at_95, **new, base=pool.base, budget=0.04, out=tmp_path / "more")
    assert report.experts[-1].fidelity < 95
    assert report.experts[-1].bytes <= 0.04 * report.model_bytes
    # Any warning is the usual one, which names no goal.
    usual = f"code has a fidelity of only {round(report.experts[-1].fidelity)}. "
    assert all(note.text.startswith(usual) for note in report.find("low_fidelity"))


@pytest.mark.slow
def test_an_expert_without_prompts_is_named_and_an_engine_can_be_the_target(
    options, shallow_pool, tmp_path
):
    experts = options["experts"] | {"code": shallow_pool("llama").experts["code"]}
    given = options | {"experts": experts, "describe": {"code": "writing programs"}}
    report = merge(
        **given, fidelity=60, target="llama.cpp", budget=beside_router(1), out=tmp_path / "out"
    )
    assert [note.experts for note in report.find("unmeasured_fidelity")] == [("code",)]
    assert report.experts[0].tensors_by_encoding.keys() == {"int4"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fidelity": 0.99}, "for 99%, give 99"),
        ({"fidelity": 100}, "less than 100"),
        ({"fidelity": float("nan")}, "fidelity"),
        ({"prompts": {}}, "give --prompts"),
        ({"recipe": "paper", "centre": None}, "would ignore it"),
    ],
)
def test_a_fidelity_that_cannot_be_searched_for_is_refused(options, tmp_path, change, message):
    with pytest.raises(OptionError, match=message):
        merge(**options | {"fidelity": 99} | change, out=tmp_path / "out")
