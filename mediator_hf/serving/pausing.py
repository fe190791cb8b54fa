"""Pause all computing for the moment in which transformers builds another model.

It does that under another default dtype, which torch keeps for the whole process. A route or a
token that another thread computed meanwhile could come out differently, or fail.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Pauses:
    """A lock that any number of threads hold while they compute, or one while they are paused."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._computing, self._is_paused = 0, False

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Keep a pause from starting during the block, which must not hold another such block."""
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def give_way(self) -> None:
        """Let a pause that is waiting take place, in the middle of a long block of `computing`."""
        if self._is_paused:
            self._leave()
            self._enter()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Wait until no thread computes, and keep it so during the block."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_paused)
            self._is_paused = True
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._computing)
            yield
        finally:
            with self._changed:
                self._is_paused = False
                self._changed.notify_all()

    def _enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_paused)
            self._computing += 1

    def _leave(self) -> None:
        with self._changed:
            self._computing -= 1
            self._changed.notify_all()


PAUSES = Pauses()
