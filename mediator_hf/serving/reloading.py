"""Put a new version in the place of the one being served, and close that once it is idle."""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from mediator_hf import heap
from mediator_hf.runtime.errors import OptionError

from .loading import Loader
from .version import Version

logger = logging.getLogger(__name__)


class Versions:
    """The `current` version, and earlier ones that requests still use. All but `close` belongs to
    the event loop. Without a `loader`, there is never another version."""

    def __init__(self, first: Version, loader: Loader | None) -> None:
        self.current, self._loader = first, loader
        self._open, self._users = {first}, Counter[Version]()
        # An engine's process ends with the thread that started it, so this one lasts.
        self._thread = ThreadPoolExecutor(1, "reload")

    @contextmanager
    def using(self) -> Iterator[Version]:
        """Yield the current version, and keep it open during the block."""
        version = self.current
        self._users[version] += 1
        try:
            yield version
        finally:
            self._users[version] -= 1
            self._retire(version)

    async def reload(self, revision: str | None) -> None:
        """Make the loader's next version current, or raise its error. Calls must take turns."""
        loop, earlier = asyncio.get_running_loop(), self.current
        self.current = await loop.run_in_executor(self._thread, self._load, revision)
        self._retire(earlier)

    def close(self) -> None:
        """Close every version, after any that is still loading has loaded."""
        self._thread.shutdown()
        while self._open:
            self._open.pop().close()

    def _load(self, revision: str | None) -> Version:
        if self._loader is None:
            raise OptionError("This server was not started from a folder or a Hub repository.")
        # What an earlier version or a refused one has left would otherwise add to the peak.
        gc.collect()
        version = self._loader.next(self.current, revision)
        self._open.add(version)
        return version

    def _retire(self, version: Version) -> None:
        if version is not self.current and not self._users[version]:
            del self._users[version]
            self._thread.submit(self._close, version)

    def _close(self, version: Version) -> None:
        self._open.discard(version)
        weights = version.preparer.model.get_memory_footprint()
        try:
            version.close()
        except Exception:
            logger.exception("An earlier version could not be closed.")
        # A model has cycles of references.
        gc.collect()
        heap.release_memory(weights)
