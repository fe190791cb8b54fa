"""Routes all the prompts that are waiting in one call, off the event loop."""

import asyncio
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mediator_hf.runtime.routes import Route

# Keeps one call short, since those who arrive during it wait for its end.
MAX_PROMPTS = 32

Waiting = tuple[list[int], asyncio.Future[Route]]


class RouteQueue:
    def __init__(self, route: Callable[[Tensor, Tensor], Route]) -> None:
        self._route = route
        self._waiting: list[Waiting] = []
        self._worker: asyncio.Task[None] | None = None

    async def route(self, prompt: list[int]) -> Route:
        """A route of one row."""
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((prompt, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await result

    async def _drain(self) -> None:
        while waiting := [own for own in self._waiting if not own[1].cancelled()]:
            self._waiting = waiting[MAX_PROMPTS:]
            await self._settle(waiting[:MAX_PROMPTS])
        self._waiting = []

    async def _settle(self, batch: list[Waiting]) -> None:
        try:
            routes = await asyncio.to_thread(self._rows, [prompt for prompt, _ in batch])
        except Exception as error:
            if len(batch) > 1:
                # Only the prompt that is at fault should fail.
                for one in batch:
                    await self._settle([one])
            elif not batch[0][1].cancelled():
                batch[0][1].set_exception(error)
            return
        for (_, result), route in zip(batch, routes, strict=True):
            if not result.cancelled():
                result.set_result(route)

    def _rows(self, prompts: list[list[int]]) -> list[Route]:
        ids = pad_sequence([torch.tensor(own) for own in prompts], True, padding_value=-1)
        route = self._route(ids.clamp(min=0), ids >= 0)
        rows = zip(route.weights.cpu().split(1), route.probabilities.cpu().split(1), strict=True)
        return [Route(route.names, weights, probabilities) for weights, probabilities in rows]
