"""The memory of paged experts keeps its bound, serves every claim, and drops the least used."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mediator_hf import ExpertError, OptionError, RepositoryError
from mediator_hf.runtime.expert_memory import (
    HALF_LIFE,
    MOST_OVERTAKINGS,
    ExpertMemory,
    Page,
    size_text,
)
from mediator_hf.runtime.paging import parse_memory

PATIENCE = 60


def pages_of(*sizes):
    return [Page(size, dict) for size in sizes]


def named(*pages):
    return dict.fromkeys(pages, "desk")


def use(memory, *pages):
    with memory.holding(named(*pages)):
        assert all(page.deltas is not None for page in pages)


def held(memory, *pages):
    (claim := memory.claim(named(*pages))).ready.result(PATIENCE)
    return claim


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    sizes=st.lists(st.integers(1, 5), min_size=6, max_size=6),
    broken=st.sets(st.integers(0, 5), max_size=2),
    routes=st.lists(st.sets(st.integers(0, 5), max_size=2), min_size=8, max_size=30),
)
def test_threads_never_pass_the_bound_and_all_finish(sizes, broken, routes):
    memory, lock, alive, peaks = ExpertMemory(10), threading.RLock(), [], [0]

    class Deltas:
        """It counts its own size for as long as anything refers to it."""

        def __init__(self, number):
            self.number = number
            with lock:
                alive.append(sizes[number])
                peaks.append(sum(alive))

        def __del__(self):
            with lock:
                alive.remove(sizes[self.number])

    def read(number):
        if number in broken:
            raise RepositoryError("it is missing.")
        return Deltas(number)

    pages = [Page(size, lambda number=number: read(number)) for number, size in enumerate(sizes)]

    def run(route):
        try:
            with memory.holding({pages[number]: str(number) for number in route}):
                return {pages[number].deltas.number for number in route}
        except ExpertError:
            return None

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(run, routes, timeout=PATIENCE))
    assert results == [None if route & broken else route for route in routes]
    assert max(peaks) <= 10 and not memory.waiting


def test_a_run_of_rare_experts_does_not_push_out_a_popular_one():
    memory, (popular, *rare) = ExpertMemory(2), pages_of(*[1] * 9)
    for page in [popular] * 3 + rare:
        use(memory, page)
    assert memory.resident == {popular, rare[-1]}
    assert (memory.loads, memory.drops) == (9, 7)


def test_an_expert_that_was_popular_long_ago_makes_room():
    memory, (old, new, third) = ExpertMemory(2), pages_of(1, 1, 1)
    for page in [old] * 8:
        use(memory, page)
    for _ in range(4 * HALF_LIFE):
        memory.claim({}).release()
    use(memory, new)
    use(memory, third)
    assert memory.resident == {new, third}


def test_a_slow_file_keeps_only_its_own_claims_waiting():
    memory, go_on = ExpertMemory(3), threading.Event()
    slow, (quick,) = Page(1, lambda: go_on.wait(PATIENCE)), pages_of(1)
    first, second = memory.claim(named(slow)), memory.claim(named(slow, quick))
    use(memory, quick)
    assert not (first.ready.done() or second.ready.done())
    first.release()
    go_on.set()
    assert second.ready.result(PATIENCE) is None and memory.loads == 2


def test_a_claim_that_waits_for_room_is_overtaken_only_so_often():
    memory, (busy, wanted) = ExpertMemory(1), pages_of(1, 1)
    claims = [held(memory, busy)]
    waiting = memory.claim(named(wanted))
    claims += [held(memory, busy) for _ in range(MOST_OVERTAKINGS)]
    late = memory.claim(named(busy))
    for claim in claims:
        assert not waiting.ready.done()
        claim.release()
    waiting.ready.result(PATIENCE)
    assert not late.ready.done()
    waiting.release()
    assert late.ready.result(PATIENCE) is None


def test_calls_that_overlap_on_one_expert_do_not_keep_another_waiting_for_ever():
    memory, (busy, wanted) = ExpertMemory(1), pages_of(1, 1)
    claim = held(memory, busy)
    waiting = memory.claim(named(wanted))
    for _ in range(MOST_OVERTAKINGS):
        use(memory, busy)
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(use, memory, busy)
        while len(memory.waiting) < 2 and not late.done():
            time.sleep(0.001)
        claim.release()
        waiting.ready.result(PATIENCE)
        has_waited = not late.done()
        waiting.release()
    assert has_waited and late.result() is None


def test_a_claim_that_is_withdrawn_loads_nothing():
    memory, (busy, wanted) = ExpertMemory(1), pages_of(1, 1)
    claim = held(memory, busy)
    memory.claim(named(wanted)).release()
    claim.release()
    claim.release()
    assert (memory.resident, memory.loads, busy.users) == ({busy}, 1, 0)


def test_a_call_inside_a_call_does_not_wait_for_itself():
    memory, (outer, small, large) = ExpertMemory(2), pages_of(1, 1, 2)
    with memory.holding(named(outer)):
        use(memory, small)
        with pytest.raises(OptionError, match="inside another call"):
            use(memory, large)
    use(memory, large)


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        ("2GB", 2e9),
        ("1.5 gib", 1.5 * 2**30),
        ("300M", 3e8),
        ("4096", 4096),
        (10**6, 1e6),
        (2e9, 2e9),
    ],
)
def test_sizes_are_read(value, limit):
    assert parse_memory(value).limit == limit


@pytest.mark.parametrize("value", ["", "lots", "2XB", "-1GB", 0, 0.5, True, float("nan"), [1]])
def test_other_sizes_are_refused(value):
    with pytest.raises(OptionError, match="expert_memory must be a size"):
        parse_memory(value)


@settings(derandomize=True)
@given(st.integers(1, 10**13))
def test_the_size_that_an_error_advises_is_enough(nbytes):
    assert nbytes <= parse_memory(size_text(nbytes)).limit <= 1.01 * nbytes + 10
