"""The allocator of a program that calls the package is left as it is."""

from unittest.mock import Mock

from mediator_hf import heap


def test_the_allocator_is_tuned_only_once_the_owner_of_the_process_allows_it(monkeypatch):
    glibc = Mock()
    monkeypatch.setattr(heap, "_glibc", lambda model_bytes: glibc)
    monkeypatch.setattr(heap, "_may_tune_allocator", False)
    with heap.reusing_memory(heap.SMALLEST_MODEL):
        pass
    glibc.mallopt.assert_not_called()
    heap.allow_tuning()
    with heap.reusing_memory(heap.SMALLEST_MODEL):
        glibc.mallopt.assert_any_call(heap.M_MMAP_MAX, 0)
    glibc.mallopt.assert_any_call(heap.M_MMAP_MAX, 65_536)
