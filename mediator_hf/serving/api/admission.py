"""Bound the requests under way and their bodies, and end them when the server stops."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from starlette.exceptions import HTTPException

from mediator_hf.serving.engines.launching import LAST_WORDS_SECONDS

from .errors import RequestError

# The number of requests bounds the bodies up to this size. What is beyond it has a shared bound,
# so that large uploads that stall cannot keep ordinary requests out.
LARGE_BODY_BYTES, SHARED_BODY_BYTES = 2**16, 2**26
STOPPING = "The server is shutting down."


class Admission:
    """The count of the requests under way, each from its first byte to the end of its reply."""

    def __init__(self, max_body_bytes: int, max_requests: int) -> None:
        self.requests, self.max_requests = 0, max_requests
        self.free_bytes = max(SHARED_BODY_BYTES, max_body_bytes)
        self.idle = asyncio.Event()
        self.idle.set()
        # The loop's time at which answers are cut off, once the server is stopping.
        self.deadline: float | None = None
        self.timeouts: set[asyncio.Timeout] = set()

    @contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Admit a request. The block gets a function that makes room for a body of some size."""
        if self.deadline is not None:
            raise HTTPException(503, STOPPING)
        self._check_room(1)
        held = 0

        def make_room(size: int) -> None:
            nonlocal held
            if (more := max(size - LARGE_BODY_BYTES - held, 0)) > self.free_bytes:
                raise HTTPException(429, "The server already has too many large requests.")
            held, self.free_bytes = held + more, self.free_bytes - more

        self.requests += 1
        self.idle.clear()
        try:
            yield make_room
        finally:
            self.requests, self.free_bytes = self.requests - 1, self.free_bytes + held
            if not self.requests:
                self.idle.set()

    @contextmanager
    def answers(self, count: int) -> Iterator[None]:
        """Count a request that has its place as one for each of its answers."""
        if count > self.max_requests:
            message = f"The request asks for {count} answers, and the server takes only"
            raise RequestError(f"{message} {self.max_requests} at a time.", "n")
        self._check_room(count - 1)
        self.requests += count - 1
        try:
            yield
        finally:
            self.requests -= count - 1

    def _check_room(self, more: int) -> None:
        if more and self.requests + more > self.max_requests:
            raise HTTPException(429, f"The server is at its limit of {self.max_requests} requests.")

    @asynccontextmanager
    async def until_drained(self) -> AsyncIterator[None]:
        """End the block with status 503 if the server's time to drain runs out."""
        timeout = asyncio.timeout_at(self.deadline)
        try:
            async with timeout:
                self.timeouts.add(timeout)
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise HTTPException(503, STOPPING) from None
        finally:
            self.timeouts.discard(timeout)

    def close(self, seconds: float) -> None:
        """Admit no more requests, and give those under way `seconds` to finish."""
        self.deadline = asyncio.get_running_loop().time() + seconds
        for timeout in self.timeouts:
            if not timeout.expired():
                timeout.reschedule(self.deadline)

    async def drain(self, seconds: float) -> None:
        """Close, and wait until every request has had its answer or its error."""
        self.close(seconds)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.idle.wait(), seconds + LAST_WORDS_SECONDS)
