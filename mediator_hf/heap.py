"""Make glibc reuse the memory of large tensors, and give it back between stages.

By default each tensor above 32 MB is mapped afresh. A merge makes thousands, and their page faults
then take a fifth of its time. The allocator belongs to the whole process, so only the `mediator`
command lets its settings be changed.
"""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# A smaller model gains nothing from either.
SMALLEST_MODEL = 200_000_000
SMALLEST_LIMIT = 3_000_000_000
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
REUSING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1}
# glibc's thresholds settle at these values in any program that uses tensors.
USUAL = {M_MMAP_MAX: 65_536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}

_may_tune_allocator = False


def allow_tuning() -> None:
    """Let `reusing_memory` take effect. Only the owner of the process may call this."""
    global _may_tune_allocator
    _may_tune_allocator = True


def _glibc(model_bytes: int) -> ctypes.CDLL | None:
    applies = model_bytes >= SMALLEST_MODEL and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if applies else None


def release_memory(model_bytes: int) -> None:
    """Give freed memory back to the system, if the model is large enough for that to matter."""
    # A model has cycles of references. The search for them is slow beside a small one's work.
    if model_bytes >= 5 * SMALLEST_MODEL:
        gc.collect()
    if glibc := _glibc(model_bytes):
        glibc.malloc_trim(0)


def limit_heap(model_bytes: int) -> None:
    """Release memory once the process outweighs the model, as a long stage fragments the heap."""
    if psutil.Process().memory_info().rss > max(model_bytes, SMALLEST_LIMIT):
        release_memory(model_bytes)


@contextmanager
def reusing_memory(model_bytes: int) -> Iterator[None]:
    """Keep large freed blocks for reuse during the block, if `allow_tuning` has been called."""

    def apply(settings: dict[int, int]) -> None:
        if _may_tune_allocator and (glibc := _glibc(model_bytes)):
            for setting in settings.items():
                glibc.mallopt(*setting)

    apply(REUSING)
    try:
        yield
    finally:
        apply(USUAL)
        release_memory(model_bytes)
