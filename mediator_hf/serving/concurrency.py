"""Run the several answers of one request together, and end them all if one fails."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")


async def _end(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def all_of(work: Sequence[Coroutine[Any, Any, Item]]) -> list[Item]:
    """Return every result in order, or raise the first error once the rest have been cancelled."""
    if len(work) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _end(tasks)


def interleaved(streams: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    """Return a stream of the items of all the streams, as they come.

    Each stream's first item comes in the streams' order, since the openai package fails on a choice
    that it meets before an earlier one.
    """

    async def items() -> AsyncGenerator[Item, None]:
        for stream in streams:
            async for item in stream:
                yield item
                break
        waiting = {asyncio.ensure_future(anext(stream)): stream for stream in streams}
        try:
            while waiting:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    stream = waiting.pop(task)
                    if not isinstance(task.exception(), StopAsyncIteration):
                        item = task.result()
                        yield item
                        waiting[asyncio.ensure_future(anext(stream))] = stream
        finally:
            await _end(waiting)

    return streams[0] if len(streams) == 1 else items()
