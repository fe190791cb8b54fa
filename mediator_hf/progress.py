"""Show the progress of a whole merge, as a bar on a terminal or as a few lines in a log.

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
    """The share of the work that is `done`, and the `span` of it that the current step covers.

    `costs` has what each stage that is yet to come is expected to take, in any unit.
    """

    def __init__(self, costs: Mapping[str, float], shown: bool) -> None:
        self.costs, self.shown = dict(costs), shown and not os.environ.get("TQDM_DISABLE")
        # Outside a stage, the span is empty and loops count for nothing.
        self.span, self.done, self.title = (0.0, 0.0), 0.0, "Starting"
        self.started, self.logged = time.monotonic(), 0
        on_terminal = self.shown and sys.stderr.isatty()
        self.bar = tqdm(total=1000, bar_format=BAR, smoothing=0) if on_terminal else None

    def reach(self, done: float) -> None:
        """Move forward to the share `done`, and show it."""
        self.done = min(max(self.done, done), 1.0)
        if self.bar is not None:
            self.bar.set_description_str(self.title, refresh=False)
            self.bar.update(round(1000 * self.done) - self.bar.n)
        elif self.shown and (step := int(self.done * LOG_LINES + 1e-6)) > self.logged:
            self.logged, elapsed = step, tqdm.format_interval(time.monotonic() - self.started)
            print(f"{self.done:4.0%} after {elapsed}: {self.title}", file=sys.stderr, flush=True)

    def place(self, share: float) -> float:
        """Return the share of the whole at which `share` of the current span is done."""
        start, stop = self.span
        return start + share * (stop - start)

    @contextmanager
    def within(self, start: float, stop: float, title: str | None) -> Iterator[None]:
        """Make `start` to `stop` the current span during the block."""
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
    """Start the measure to which `stage`, `part` and `track` report during the block."""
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
    """Give the block its stage's share of what is left. The last percent is for finishing."""
    progress = _progress()
    left = sum(progress.costs.values()) or 1.0
    share = progress.costs.pop(name, 0.0) / left
    with progress.within(progress.done, progress.done + share * (0.99 - progress.done), title):
        yield


def scale_stages(names: Iterable[str], factor: float) -> None:
    """Correct the cost of stages that are yet to come, now that it is better known."""
    costs = _progress().costs
    costs |= {name: factor * costs[name] for name in names if name in costs}


@contextmanager
def part(start: float, stop: float, title: str | None = None) -> Iterator[None]:
    """Give the block the part of the current span from share `start` to share `stop`."""
    progress = _progress()
    with progress.within(progress.place(start), progress.place(stop), title):
        yield


def track(
    items: Sequence[Item], title: str | None = None, costs: Sequence[float] | None = None
) -> Iterator[Item]:
    """Yield the items, each within its part of the current span."""
    ends = [0.0, *accumulate(costs or [1.0] * len(items))]
    shares = [end / (ends[-1] or 1.0) for end in ends]
    for index, item in enumerate(items):
        with part(shares[index], shares[index + 1], title):
            yield item


def counter(total: int) -> Callable[[], None]:
    """Return a function to call `total` times, from any thread, as autograd's hooks need."""
    progress = _progress()
    places = iter([progress.place((step + 1) / total) for step in range(total)])
    return lambda: progress.reach(next(places, 0.0))


@contextmanager
def no_library_bars() -> Iterator[None]:
    """Hide the bar that transformers draws for each model that it loads, even in a log."""
    were_enabled = logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):  # if an environment variable has decided
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            with warnings.catch_warnings(action="ignore"):
                logging.enable_progress_bar()
