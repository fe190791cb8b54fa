"""Gives each of the CPU's threads its own tensor, where tensors are too small to share."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch

from mediator_hf.progress import part, track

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
    small = {name: n for name, n in sizes.items() if workers > 1 and n <= LARGEST_ON_ONE_THREAD}
    large = {name: n for name, n in sizes.items() if name not in small}
    share = sum(large.values()) / (sum(sizes.values()) or 1)
    with part(0, share):
        results = {name: work(name) for name in track([*large], title, [*large.values()])}
    if small:
        pool = ThreadPoolExecutor(
            workers, initializer=partial(torch.set_num_threads, threads // workers)
        )
        try:
            finished = pool.map(torch.no_grad()(work), small)
            with part(share, 1):
                for name in track([*small], title, [*small.values()]):
                    results[name] = next(finished)
        finally:
            pool.shutdown(cancel_futures=True)
            # The workers' count has become the default for new threads.
            torch.set_num_threads(threads)
    return {name: results[name] for name in sizes}
