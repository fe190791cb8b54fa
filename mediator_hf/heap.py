"""Makes glibc reuse the memory of large tensors, and give it back between stages.

By default each tensor above 32 MB is mapped afresh. A merge makes thousands, and their page faults
then take a fifth of its time.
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
# Where glibc's own thresholds settle in any program that uses tensors.
USUAL = {M_MMAP_MAX: 65_536, M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}


def _glibc(model_bytes: int) -> ctypes.CDLL | None:
    applies = model_bytes >= SMALLEST_MODEL and platform.libc_ver()[0] == "glibc"
    return ctypes.CDLL(None) if applies else None


def release_memory(model_bytes: int) -> None:
    # A model has cycles of references. The search for them is slow beside a small one's work.
    if model_bytes >= 5 * SMALLEST_MODEL:
        gc.collect()
    if glibc := _glibc(model_bytes):
        glibc.malloc_trim(0)


def limit_heap(model_bytes: int) -> None:
    """Freed blocks fragment over a long stage. They go back once they outweigh the model."""
    if psutil.Process().memory_info().rss > max(model_bytes, SMALLEST_LIMIT):
        release_memory(model_bytes)


@contextmanager
def reusing_memory(model_bytes: int) -> Iterator[None]:
    def apply(settings: dict[int, int]) -> None:
        if glibc := _glibc(model_bytes):
            for setting in settings.items():
                glibc.mallopt(*setting)

    apply(REUSING)
    try:
        yield
    finally:
        apply(USUAL)
        release_memory(model_bytes)
