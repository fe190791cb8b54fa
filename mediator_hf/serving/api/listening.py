"""Run the application in uvicorn, reload it at SIGHUP, and let its answers end before it stops."""

import asyncio
import signal
import socket
import threading

import uvicorn

from mediator_hf.serving.engines.launching import LAST_WORDS_SECONDS

from .app import Application


def reload_at_sighup(app: Application) -> None:
    """Make SIGHUP reload the application, if the running event loop can take signals."""
    if hasattr(signal, "SIGHUP") and threading.current_thread() is threading.main_thread():
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, app.reload_soon)


class DrainingServer(uvicorn.Server):
    """A uvicorn server that gives answers `drain_seconds` to finish, and then an error."""

    def __init__(self, app: Application, drain_seconds: float, **options: object) -> None:
        config = uvicorn.Config(app, **options)  # type: ignore[arg-type]
        # uvicorn cuts connections without a word, so it acts only on clients that do not read.
        config.timeout_graceful_shutdown = int(drain_seconds) + 1 + LAST_WORDS_SECONDS
        super().__init__(config)
        self.app, self.admission, self.drain_seconds = app, app.admission, drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        reload_at_sighup(self.app)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.admission.close(self.drain_seconds)
        hurry = asyncio.create_task(self._end_answers_when_forced())
        await super().shutdown(sockets)
        if self.force_exit:
            await hurry
        hurry.cancel()

    async def _end_answers_when_forced(self) -> None:
        """End all answers at a second Ctrl-C, which uvicorn shows only by setting a flag."""
        while not self.force_exit:
            await asyncio.sleep(0.1)
        await self.admission.drain(0)
