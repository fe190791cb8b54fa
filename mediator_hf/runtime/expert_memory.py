"""Share a bounded memory among experts: load one when it is claimed, and drop the least used.

Nothing here knows what an expert holds. Each is read in a thread of its own and outside the lock,
so a slow file keeps only its own callers waiting.
"""

import math
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from .errors import ExpertError, OptionError, RepositoryError

# A use counts half as much after this many later claims.
HALF_LIFE = 1000
# So many claims that fit may pass one that waits for room. Then all wait, so that it gets its turn.
MOST_OVERTAKINGS = 32


def size_text(nbytes: float) -> str:
    """Return a size as `expert_memory` takes it, rounded up."""
    power = sum(nbytes >= 1000**step for step in (2, 3))
    return f"{math.ceil(nbytes / (10 * 1000**power)) / 100:g}{'kMG'[power]}B"


class Page:
    """One expert's place in the memory. It takes `nbytes` while its `deltas` are loaded.

    Attributes:
        read: It returns the deltas, or raises RepositoryError.
        users: The claims that hold it. The thread that reads it counts as one.
        rank: The time, counted in claims, at which a single use would weigh as much as all of its
            uses do. It outlasts the deltas, so a popular expert that was dropped is soon safe.
    """

    def __init__(self, nbytes: int, read: Callable[[], Any]) -> None:
        self.nbytes, self.read = nbytes, read
        self.deltas: Any = None
        self.users, self.rank = 0, -math.inf

    def note_use(self, now: int) -> None:
        self.rank = now + HALF_LIFE * math.log2(1 + 2 ** ((self.rank - now) / HALF_LIFE))


class Claim:
    """A request for some `pages`, each with its expert's name. It holds them all or none.

    `ready` is done once they are loaded, or fails if one cannot be. They stay until `release`.
    """

    def __init__(self, memory: "ExpertMemory", pages: Mapping[Page, str]) -> None:
        self.memory, self.pages = memory, pages
        self.ready: Future[None] = Future()
        # Only `release` withdraws a claim, and a future that is running cannot be cancelled.
        self.ready.set_running_or_notify_cancel()
        self.is_granted, self.overtakings = False, 0

    def release(self) -> None:
        """Let go of the pages, or stop waiting for them. Only the first call counts."""
        self.memory.release(self)


class ExpertMemory:
    """Keeps the pages that are loaded or loading within `limit` bytes. Models may share one.

    Attributes:
        loads, failures, drops: How often a page was read, could not be, and made room for another.
    """

    def __init__(self, limit: float) -> None:
        self.limit, self.nbytes = limit, 0
        self.loads = self.failures = self.drops = 0
        self.resident: set[Page] = set()
        self.waiting: list[Claim] = []
        self._in_use: set[Page] = set()
        self._loading: list[Claim] = []
        self._claims = 0
        self._lock, self._thread = threading.RLock(), threading.local()

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """Give a copy of the model an empty memory of its own."""
        return ExpertMemory, (self.limit,)

    def claim(self, pages: Mapping[Page, str]) -> Claim:
        """Ask for some pages, in turn with other claims. This does not block."""
        if (needed := sum(page.nbytes for page in pages)) > self.limit:
            raise OptionError(
                f"This call needs {len(pages)} experts at once, which take {size_text(needed)}, "
                f"but expert_memory is {size_text(self.limit)}. Use fewer experts in a route or "
                "fewer routes in a batch, or raise expert_memory."
            )
        claim = Claim(self, pages)
        with self._lock:
            self._claims += 1
            for page in pages:
                page.note_use(self._claims)
            if pages:
                self.waiting.append(claim)
                self._admit()
            else:
                self._grant(claim)
        return claim

    @contextmanager
    def holding(self, pages: Mapping[Page, str]) -> Iterator[None]:
        """Wait for some pages in turn with other claims, and keep them during the block."""
        is_nested = getattr(self._thread, "is_holding", False)
        with self._lock:
            claim = self.claim(pages)
            if is_nested and not claim.is_granted:
                self._pass_the_queue(claim)
        try:
            self._thread.is_holding = is_nested or bool(pages)
            claim.ready.result()
            yield
        finally:
            self._thread.is_holding = is_nested
            claim.release()

    def release(self, claim: Claim) -> None:
        with self._lock:
            if claim in self._loading:
                self._loading.remove(claim)
            if claim.is_granted:
                claim.is_granted = False
                self._let_go(claim.pages)
            elif claim in self.waiting:
                self.waiting.remove(claim)
                self._admit()

    def unload(self, pages: Iterable[Page]) -> None:
        """Drop those of `pages` that nobody uses."""
        with self._lock:
            for page in self.resident.intersection(pages) - self._in_use:
                self._drop(page)

    def _fits(self, claim: Claim) -> bool:
        return sum(page.nbytes for page in self._in_use.union(claim.pages)) <= self.limit

    def _pass_the_queue(self, claim: Claim) -> None:
        """Grant or refuse the claim of a thread that holds pages, which could wait for itself."""
        if not self._fits(claim):
            claim.release()
            raise OptionError(
                "This call runs inside another call of the model, and expert_memory has no room "
                "for the experts of both. Raise it."
            )
        self.waiting.remove(claim)
        self._grant(claim)
        self._admit()

    def _admit(self) -> None:
        """Grant the waiting claims that fit beside those that are held, the oldest first."""
        blocked = None
        for claim in list(self.waiting):
            if not self._fits(claim):
                blocked = blocked or claim
                continue
            if blocked is not None:
                if blocked.overtakings >= MOST_OVERTAKINGS:
                    return
                blocked.overtakings += 1
            self.waiting.remove(claim)
            self._grant(claim)

    def _grant(self, claim: Claim) -> None:
        claim.is_granted = True
        self._in_use.update(claim.pages)
        for page in claim.pages:
            page.users += 1
        for page in [page for page in claim.pages if page not in self.resident]:
            while self.nbytes + page.nbytes > self.limit:
                self._drop(min(self.resident - self._in_use, key=lambda idle: idle.rank))
                self.drops += 1
            self.resident.add(page)
            self.nbytes += page.nbytes
            page.users += 1
            threading.Thread(target=self._load, args=(page,), name="expert", daemon=True).start()
        if any(page.deltas is None for page in claim.pages):
            self._loading.append(claim)
        else:
            claim.ready.set_result(None)

    def _drop(self, page: Page) -> None:
        self.resident.remove(page)
        self.nbytes -= page.nbytes
        page.deltas = None

    def _let_go(self, pages: Iterable[Page]) -> None:
        before = len(self._in_use)
        for page in pages:
            page.users -= 1
            if not page.users:
                self._in_use.remove(page)
        if len(self._in_use) < before:
            self._admit()

    def _load(self, page: Page) -> None:
        try:
            deltas = page.read()
        except BaseException as error:
            # Its frames hold whatever was read.
            traceback.clear_frames(error.__traceback__)
            self._fail(page, error)
            return
        with self._lock:
            page.deltas, self.loads = deltas, self.loads + 1
            # The page may be dropped before this thread has ended.
            del deltas
            for claim in list(self._loading):
                if all(each.deltas is not None for each in claim.pages):
                    self._loading.remove(claim)
                    claim.ready.set_result(None)
            self._let_go([page])

    def _fail(self, page: Page, cause: BaseException) -> None:
        """End the claims that wait for a page. The next claim will try to read it again."""
        with self._lock:
            self.failures += 1
            self._drop(page)
            failed = [claim for claim in self._loading if page in claim.pages]
            for claim in failed:
                self._loading.remove(claim)
                claim.is_granted = False
            self._let_go([page, *(each for claim in failed for each in claim.pages)])
        for claim in failed:
            error = cause
            if isinstance(cause, RepositoryError):
                error = ExpertError(f"The expert {claim.pages[page]!r} cannot be loaded: {cause}")
                error.__cause__ = cause.__cause__
            claim.ready.set_exception(error)
