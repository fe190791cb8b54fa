"""Route all the prompts that are waiting in one call, off the event loop."""

import asyncio
from collections.abc import Callable

from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.routes import Route

# Keeps one call short, since those who arrive during it wait for its end.
MAX_PROMPTS = 32

Waiting = tuple[Prompt, asyncio.Future[Route]]


class RouteQueue:
    """Gathers prompts while the router is busy, since it reads several faster than each alone."""

    def __init__(self, route: Callable[[list[Prompt]], Route]) -> None:
        self._route = route
        self._waiting: list[Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    async def route(self, prompt: Prompt) -> Route:
        """Return the route of one prompt."""
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((prompt, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await result

    async def _drain(self) -> None:
        while waiting := [entry for entry in self._waiting if not entry[1].cancelled()]:
            self._waiting = waiting[MAX_PROMPTS:]
            await self._settle(waiting[:MAX_PROMPTS])
        self._waiting = []

    async def _settle(self, batch: list[Waiting]) -> None:
        try:
            routes = await asyncio.to_thread(self._route, [prompt for prompt, _ in batch])
        except Exception as error:
            if len(batch) > 1:
                # Only the prompt that is at fault should fail.
                for one in batch:
                    await self._settle([one])
            elif not batch[0][1].cancelled():
                batch[0][1].set_exception(error)
            return
        for row, (_, result) in enumerate(batch):
            if not result.cancelled():
                result.set_result(routes.select([row]))
