"""Take one request for an answer, from its body's first byte to its reply's last."""

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import aclosing, nullcontext
from typing import TYPE_CHECKING, Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.version import Version

from .admission import LARGE_BODY_BYTES, Admission
from .errors import Failure
from .fields import Json
from .replies import Reply
from .requests import Body, any_body
from .route_fields import route_fields, route_headers, topic_of

if TYPE_CHECKING:
    from .app import Application

UPLOAD_SECONDS = 60


class Endpoint:
    """The ASGI handler of one path, which reads a `body_type` and writes a `reply_type`.

    It uses no Starlette handler, so that one block holds an answer from its start to its last byte.
    """

    def __init__(self, app: "Application", body_type: type[Body], reply_type: type[Reply]) -> None:
        self.app, self.reply_type = app, reply_type
        self.parse: Callable[[bytes], Body] = body_type.parse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, request = self.app, Request(scope, receive)
        try:
            with app.admission.place() as make_room:
                async with app.admission.until_drained():
                    content = await _read(request, app.max_bytes, make_room)
                return await _while_connected(self._answer(request, content, send), receive)
        except ClientDisconnect:
            return None
        except Exception as error:
            refusal = app.error(Failure.of(error))
        return await refusal(scope, receive, send)

    async def _prepare(self, request: Request, content: bytes) -> tuple[Body, Generation]:
        app = self.app
        turn = app.large_bodies if len(content) > LARGE_BODY_BYTES else nullcontext()
        async with app.admission.until_drained(), turn:
            body = await asyncio.to_thread(self.parse, content)
            return body, await app.version.preparer.prepare(body, app.key_experts(request))

    async def _answer(self, request: Request, content: bytes, send: Send) -> None:
        """Parse and prepare a request, run it on the engine, and send its reply."""
        app, version, arrival = self.app, self.app.version, time.monotonic()
        body, generation = await self._prepare(request, content)
        request_id = request.headers.get("x-request-id", "")[:128] or str(uuid.uuid4())
        headers = {"x-request-id": request_id} | route_headers(generation, version.fingerprint)
        async with aclosing(version.engine.generate(generation)) as tokens:
            answer = app.answer(body, generation, tokens)
            reply = self.reply_type(request_id, _about(version), body, answer)
            with app.metrics.track(answer, arrival):
                async with app.admission.until_drained():
                    await answer.start()
                    whole = None if body.stream else await reply.whole()
                if whole is None:
                    return await _stream(reply, headers, send, app.admission)
        response = Response(_json(whole), 200, headers, "application/json")
        await response(request.scope, request.receive, send)


class RouteEndpoint(Endpoint):
    """The handler of /v1/route, which prepares any request and runs no engine."""

    def __init__(self, app: "Application") -> None:
        self.app, self.parse = app, any_body

    async def _answer(self, request: Request, content: bytes, send: Send) -> None:
        _, generation = await self._prepare(request, content)
        version = self.app.version
        fields = route_fields(generation, explained=True) | {"topic": topic_of(generation)}
        reply = {"object": "route", **_about(version), **fields}
        headers = route_headers(generation, version.fingerprint)
        response = Response(_json(reply), 200, headers, "application/json")
        await response(request.scope, request.receive, send)


def _about(version: Version) -> Json:
    return {"model": version.preparer.name, "system_fingerprint": version.fingerprint}


def _json(value: Json) -> str:
    # In ASCII, because some clients split a stream at every line break that Unicode has.
    return json.dumps(value, separators=(",", ":"))


async def _read(request: Request, limit: int, make_room: Callable[[int], None]) -> bytes:
    """Return a request's body. Refuse one that is slow, over `limit` bytes, or has no room."""

    def admit(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"The body is larger than {limit} bytes.")
        make_room(size)

    if (declared := request.headers.get("content-length", "")).isdigit():
        admit(int(declared))
    content = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                admit(len(content) + len(chunk))
                content += chunk
    except TimeoutError as error:
        raise HTTPException(408, f"The body took more than {UPLOAD_SECONDS} seconds.") from error
    return bytes(content)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client leaves.

    Once the body has been read, the only message that is left to receive says that it has.
    """
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()


async def _stream(reply: Reply, headers: dict[str, str], send: Send, admission: Admission) -> None:
    """Send a reply as server-sent events."""

    async def write(text: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    headers |= {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
    raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})
    try:
        async with admission.until_drained():
            async for event in reply.events():
                await write(event_text(event))
    except Exception as error:
        # The status has been sent, so the stream itself must say so.
        reply.answer.finish_reason = "error"
        await write("".join(map(event_text, reply.failure(Failure.of(error)))))
    await write(reply.last_event, more=False)


def event_text(event: Json) -> str:
    """Return one server-sent event. It is named after its `type`, if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_json(event)}\n\n"
