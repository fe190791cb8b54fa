"""One measure of progress for a whole merge: a bar on a terminal, and a few lines in a log.

Each stage gets a span of the whole, and each item of a loop a part of the span around it.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import TypeVar

from tqdm import tqdm
from transformers.utils import logging

Item = TypeVar("Item")

LOG_LINES = 10
BAR = "{desc:<32.32} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


class Progress:
    """`costs` has what each stage is expected to take, in any unit."""

    def __init__(self, costs: Mapping[str, float], shown: bool) -> None:
        self.costs, self.shown = dict(costs), shown and not os.environ.get("TQDM_DISABLE")
        # Outside a stage, the span is empty and loops count for nothing.
        self.span, self.done, self.title = (0.0, 0.0), 0.0, "Starting"
        self.started, self.logged = time.monotonic(), 0
        on_terminal = self.shown and sys.stderr.isatty()
        self.bar = tqdm(total=1000, bar_format=BAR, smoothing=0) if on_terminal else None

    def reach(self, done: float) -> None:
        self.done = min(max(self.done, done), 1.0)
        if self.bar is not None:
            self.bar.set_description_str(self.title, refresh=False)
            self.bar.update(round(1000 * self.done) - self.bar.n)
        elif self.shown and (step := int(self.done * LOG_LINES + 1e-6)) > self.logged:
            self.logged, elapsed = step, tqdm.format_interval(time.monotonic() - self.started)
            print(f"{self.done:4.0%} after {elapsed}: {self.title}", file=sys.stderr, flush=True)

    def place(self, share: float) -> float:
        start, stop = self.span
        return start + share * (stop - start)

    @contextmanager
    def within(self, start: float, stop: float, title: str | None) -> Iterator[None]:
        around, self.span = self.span, (start, stop)
        self.title = title or self.title
        self.reach(start)
        try:
            yield
            self.reach(stop)
        finally:
            self.span = around


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


def _progress() -> Progress:
    return _current.get() or Progress({}, shown=False)


@contextmanager
def showing_progress(costs: Mapping[str, float], shown: bool = True) -> Iterator[Progress]:
    progress = Progress(costs, shown)
    token = _current.set(progress)
    try:
        yield progress
        progress.title = "Done"
        progress.reach(1.0)
    finally:
        _current.reset(token)
        if progress.bar is not None:
            progress.bar.close()


@contextmanager
def stage(name: str, title: str | None = None) -> Iterator[None]:
    """It gets its share of what is left. The last percent is for putting the files in place."""
    progress = _progress()
    left = sum(progress.costs.values()) or 1.0
    share = progress.costs.pop(name, 0.0) / left
    with progress.within(progress.done, progress.done + share * (0.99 - progress.done), title):
        yield


def scale_stages(names: Iterable[str], factor: float) -> None:
    """For stages yet to come, whose cost is now better known."""
    costs = _progress().costs
    costs |= {name: factor * costs[name] for name in names if name in costs}


@contextmanager
def part(start: float, stop: float, title: str | None = None) -> Iterator[None]:
    """From one share of the current span to another."""
    progress = _progress()
    with progress.within(progress.place(start), progress.place(stop), title):
        yield


def track(
    items: Sequence[Item], title: str | None = None, costs: Sequence[float] | None = None
) -> Iterator[Item]:
    """The items, each within its part of the current span."""
    ends = [0.0, *accumulate(costs or [1.0] * len(items))]
    shares = [end / (ends[-1] or 1.0) for end in ends]
    for index, item in enumerate(items):
        with part(shares[index], shares[index + 1], title):
            yield item


def counter(total: int) -> Callable[[], None]:
    """A function to call `total` times, from any thread, as autograd's hooks need."""
    progress = _progress()
    places = iter([progress.place((step + 1) / total) for step in range(total)])
    return lambda: progress.reach(next(places, 0.0))


@contextmanager
def no_library_bars() -> Iterator[None]:
    """transformers draws its own for each model that it loads, even in a log."""
    were_enabled = logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):  # if an environment variable has decided
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()
