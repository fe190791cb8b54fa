"""The planner's choices are nearly as good as those of a search of every plan."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf.compression.planning.planner import (
    Candidate,
    Priority,
    lower_hull,
    plan,
    predicted_loss,
)

SEEDED = settings(max_examples=100, deadline=None, derandomize=True, database=None)
TOLERANCE = 1e-9


@st.composite
def tensors(draw):
    """Draw a tensor's candidates. The first is free, and any other may be a bad buy."""
    additive, worst = draw(st.sampled_from([False, False, True])), draw(st.integers(1, 100))
    priced = draw(st.lists(st.tuples(st.integers(1, 30), st.integers(0, worst)), max_size=3))
    return [
        Candidate(size, error / 100, additive=additive) for size, error in [(0, worst), *priced]
    ]


@st.composite
def smooth_tensors(draw):
    """Draw many small steps, like a low-rank delta's ranks, which leave a plan little slack."""
    additive, worst = draw(st.sampled_from([False, False, True])), draw(st.integers(1, 100))
    step, decay = draw(st.integers(2, 3)), draw(st.integers(60, 95)) / 100
    return [
        Candidate(step * rank, worst / 100 * decay**rank, additive=additive) for rank in range(16)
    ]


def named(values, prefix):
    return {f"{prefix}{index}": value for index, value in enumerate(values)}


def pools(tensor, experts, tensors_each):
    expert = st.lists(tensor, min_size=1, max_size=tensors_each).map(
        lambda drawn: named(drawn, "w")
    )
    return st.lists(expert, min_size=1, max_size=experts).map(lambda drawn: named(drawn, "e"))


PRIORITIES = st.dictionaries(st.sampled_from(["e0", "e1"]), st.sampled_from([0.1, 0.5, 4.0]))


def loss(candidates, chosen):
    """Return one expert's loss, worked out apart from the planner."""
    whole = sum(free.error for free, *_ in candidates.values() if not free.additive)
    together = sum(candidate.error for candidate in chosen if not candidate.additive)
    return (together / (whole or 1)) ** 2 + sum(
        candidate.error for candidate in chosen if candidate.additive
    )


def outcome(pool, chosen, priorities):
    """Return the bytes and the weighted loss of one list of candidates for each expert."""
    losses = (
        priorities.get(name, 1) * loss(pool[name], choice)
        for name, choice in zip(pool, chosen, strict=True)
    )
    return sum(candidate.bytes for choice in chosen for candidate in choice), sum(losses)


def least_losses(pool, priorities):
    """Return the least loss of any plan of each size, from all candidates and not only the hull."""
    best = {0: 0.0}
    for name, candidates in pool.items():
        choices = itertools.product(*candidates.values())
        outcomes = [outcome({name: candidates}, [choice], priorities) for choice in choices]
        earlier, best = best, {}
        for (size, lost), (more, also) in itertools.product(earlier.items(), outcomes):
            best[size + more] = min(lost + also, best.get(size + more, float("inf")))
    return best


def hulls(pool):
    return {
        name: {w: lower_hull(c) for w, c in by_tensor.items()} for name, by_tensor in pool.items()
    }


def planned(pool, budget, priorities):
    chosen = plan(
        hulls(pool), budget, 0.0, {name: Priority(weight) for name, weight in priorities.items()}
    )
    assert chosen.keys() == pool.keys()
    for name, by_tensor in pool.items():
        assert chosen[name].keys() == by_tensor.keys()
        assert all(chosen[name][tensor] in by_tensor[tensor] for tensor in by_tensor)
    return outcome(pool, [list(chosen[name].values()) for name in pool], priorities)


@pytest.mark.parametrize(
    "cases", [pools(tensors(), 3, 3), pools(smooth_tensors(), 3, 2)], ids=["coarse", "smooth"]
)
@SEEDED
@given(data=st.data(), percent=st.integers(0, 110), priorities=PRIORITIES)
def test_a_plan_fits_and_is_within_a_few_steps_of_the_best(cases, data, percent, priorities):
    pool = data.draw(cases)
    rivals = least_losses(pool, priorities)
    budget = max(rivals) * percent // 100
    size, lost = planned(pool, budget, priorities)
    assert size <= budget
    # The loss is convex, so the best plan that may take steps in part has all the steps above some
    # gain per byte, and parts of at most one for each expert. Steps taken whole can overshoot it by
    # that much, and the first one that does not fit leaves at most its own size unspent.
    steps = [
        max(b.bytes - a.bytes for hull in by_tensor.values() for a, b in itertools.pairwise(hull))
        for by_tensor in hulls(pool).values()
        if any(len(hull) > 1 for hull in by_tensor.values())
    ]
    slack = sum(steps) + max(steps, default=0)
    for rival_size, rival_lost in rivals.items():
        assert rival_size > budget - slack or lost <= rival_lost + TOLERANCE


@SEEDED
@given(pools(tensors(), 1, 4), st.data())
def test_the_predicted_loss_is_the_one_that_is_minimised(pool, data):
    chosen = {name: data.draw(st.sampled_from(offered)) for name, offered in pool["e0"].items()}
    assert predicted_loss(pool["e0"], chosen) == pytest.approx(loss(pool["e0"], chosen.values()))


def test_a_step_that_does_not_fit_leaves_its_bytes_to_a_smaller_one():
    large = [Candidate(0, 1.0), Candidate(10, 0.0)]
    small = [Candidate(0, 0.1), Candidate(9, 0.0)]
    chosen = plan({"e": {"large": large, "small": small}}, 9, 0.0, {})
    assert chosen == {"e": {"large": large[0], "small": small[1]}}


@pytest.mark.parametrize(
    ("keep", "budget", "spent"), [(False, 99, 1), (True, 99, 51), (True, 50, 1)]
)
def test_a_step_that_buys_too_little_is_taken_only_if_it_is_to_be_kept(keep, budget, spent):
    candidates = [Candidate(0, 1.0), Candidate(1, 0.01), Candidate(51, 0.0, keep=keep)]
    assert plan({"e": {"w": candidates}}, budget, 1e-3, {})["e"]["w"].bytes == spent


def test_a_surprising_loss_moves_bytes_from_the_embedding_to_the_layers():
    layer = [Candidate(0, 1.0), Candidate(10, 0.2, "int4"), Candidate(20, 0.1, "int4")]
    table = [Candidate(0, 0.05, additive=True), Candidate(10, 0.0, "grid", additive=True)]
    by_tensor = {"layer": layer, "embedding": table}
    first = plan({"e": by_tensor}, 20, 0.0, {})["e"]
    assert [chosen.bytes for chosen in first.values()] == [10, 10]
    priority = Priority.measured(by_tensor, first, loss=0.16)
    assert priority == pytest.approx((1, 4)) and priority.loss(by_tensor, first) == pytest.approx(
        0.16
    )
    second = plan({"e": by_tensor}, 20, 0.0, {"e": priority})["e"]
    assert [chosen.bytes for chosen in second.values()] == [20, 0]
    assert Priority.measured(by_tensor, first, loss=0.02) == pytest.approx((0.5, 1))
