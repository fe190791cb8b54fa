"""Run the application in uvicorn, and let its answers end before it stops."""

import asyncio
import socket

import uvicorn

from mediator_hf.serving.engines.launching import LAST_WORDS_SECONDS

from .app import Application


class DrainingServer(uvicorn.Server):
    """A uvicorn server that gives answers `drain_seconds` to finish, and then an error."""

    def __init__(self, app: Application, drain_seconds: float, **options: object) -> None:
        config = uvicorn.Config(app, **options)  # type: ignore[arg-type]
        # uvicorn cuts connections without a word, so it acts only on clients that do not read.
        config.timeout_graceful_shutdown = int(drain_seconds) + 1 + LAST_WORDS_SECONDS
        super().__init__(config)
        self.admission, self.drain_seconds = app.admission, drain_seconds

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
