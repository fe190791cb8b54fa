"""Gives each of the CPU's threads its own tensor, where tensors are too small to share."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from mediator_hf.progress import track

Result = TypeVar("Result")

# All threads work together on a tensor with more entries, so memory holds one such at a time.
LARGEST_ON_ONE_THREAD = 2**21
# More would mostly wait for Python's lock.
MOST_WORKERS = 4


def for_each_tensor(
    work: Callable[[str], Result], sizes: Mapping[str, int], device: torch.device, title: str
) -> dict[str, Result]:
    """By name, in the order of `sizes`. The results do not depend on which thread had which."""
    threads = torch.get_num_threads()
    workers = min(threads, MOST_WORKERS) if device.type == "cpu" else 1
    small = [name for name in sizes if workers > 1 and sizes[name] <= LARGEST_ON_ONE_THREAD]
    names = [*(name for name in sizes if name not in small), *small]
    pool = ThreadPoolExecutor(
        workers, initializer=partial(torch.set_num_threads, threads // workers)
    )
    results: dict[str, Result] = {}
    started: Iterator[Result] | None = None
    try:
        for name in track(names, title, [sizes[name] for name in names]):
            if name not in small:
                results[name] = work(name)
            else:
                started = started or pool.map(torch.no_grad()(work), small)
                results[name] = next(started)
    finally:
        pool.shutdown(cancel_futures=True)
        # The workers' count has become the default for new threads.
        torch.set_num_threads(threads)
    return {name: results[name] for name in sizes}
