"""Take one request for answers or a route, from its body's first byte to its reply's last."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mediator_hf.serving.concurrency import all_of
from mediator_hf.serving.engines.engine import Engine, ScoredToken
from mediator_hf.serving.preparation import Prepared
from mediator_hf.serving.route_queue import MAX_PROMPTS
from mediator_hf.serving.version import Version

from .admission import LARGE_BODY_BYTES, Admission
from .answer import Answer
from .errors import Failure, field_error
from .fields import Json
from .replies import Reply
from .requests import Body, any_body
from .route_fields import log_row, route_fields, route_headers, topic_of

if TYPE_CHECKING:
    from .app import Application

UPLOAD_SECONDS = 60
# A short request could otherwise ask for gigabytes of them.
MAX_PROMPT_SCORES = 2**20


class Routed(NamedTuple):
    """A request whose `prompts` have been prepared by one `version`, and its reply's `headers`."""

    version: Version
    body: Body
    prompts: list[Prepared]
    headers: dict[str, str]


class Endpoint:
    """The ASGI handler of a path whose requests are routed. `parse` reads their bodies.

    It uses no Starlette handler, so that one block holds an answer from its start to its last byte.
    """

    def __init__(self, app: "Application", parse: Callable[[bytes], Body]) -> None:
        self.app, self.parse = app, parse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, request = self.app, Request(scope, receive)
        try:
            with app.admission.place() as make_room:
                async with app.admission.until_drained():
                    content = await read_body(request, app.version.max_body_bytes, make_room)
                return await _while_connected(self._reply(request, content, send), receive)
        except ClientDisconnect:
            return None
        except Exception as error:
            refusal = app.error(Failure.of(error))
        return await refusal(scope, receive, send)

    async def _reply(self, request: Request, content: bytes, send: Send) -> None:
        raise NotImplementedError

    @asynccontextmanager
    async def _routed(self, request: Request, content: bytes) -> AsyncIterator[Routed]:
        """Parse, route and log a request. The block has its version, and room for its answers."""
        app = self.app
        key = app.access.caller(request.scope)
        turn = app.large_bodies if len(content) > LARGE_BODY_BYTES else nullcontext()
        request_id = request.headers.get("x-request-id", "")[:128].strip() or str(uuid.uuid4())
        async with AsyncExitStack() as held:
            version, prompts = held.enter_context(app.versions.using()), []
            async with app.admission.until_drained(), turn:
                body = await asyncio.to_thread(self.parse, content)
                held.enter_context(app.admission.answers(body.prompt_count * body.answer_count))
                bodies, experts = body.by_prompt(), None if key is None else key.experts
                for start in range(0, len(bodies), MAX_PROMPTS):
                    some = bodies[start : start + MAX_PROMPTS]
                    prompts += await all_of([version.preparer.prepare(b, experts) for b in some])
            for prepared in prompts:
                app.metrics.count_route(prepared)
            if app.route_log is not None:
                about = {"id": request_id, "path": request.scope["path"], "key": key and key.name}
                about["system_fingerprint"] = version.fingerprint
                rows = [log_row(prepared, prepared.asked) | about for prepared in prompts]
                if not await asyncio.to_thread(
                    app.route_log.write, rows, version.preparer.tokenizer
                ):
                    app.metrics.unlogged.inc(len(rows))
            headers = {"x-request-id": request_id} | route_headers(prompts[0], version.fingerprint)
            yield Routed(version, body, prompts, headers)


class RouteEndpoint(Endpoint):
    """The handler of /v1/route, which prepares any request and runs no engine."""

    def __init__(self, app: "Application") -> None:
        super().__init__(app, any_body)

    async def _reply(self, request: Request, content: bytes, send: Send) -> None:
        async with self._routed(request, content) as (version, _, prompts, headers):
            routes = [route_fields(p, explained=True) | {"topic": topic_of(p)} for p in prompts]
            reply = {"object": "route", **version.about, **routes[0]}
        if len(routes) > 1:
            reply["data"] = routes
        await _send_json(reply, headers, request, send)


class AnswerEndpoint(Endpoint):
    """The handler of a path that reads a `body_type` and writes a `reply_type`."""

    def __init__(self, app: "Application", body_type: type[Body], reply_type: type[Reply]) -> None:
        super().__init__(app, body_type.parse)
        self.reply_type = reply_type

    async def _reply(self, request: Request, content: bytes, send: Send) -> None:
        app, arrival = self.app, time.monotonic()
        async with AsyncExitStack() as held:
            routed = await held.enter_async_context(self._routed(request, content))
            version, body, prompts, headers = routed
            _check_size(body, prompts)
            answers = []
            for generation in (_nth(p, n) for p in prompts for n in range(body.answer_count)):
                tokens = version.engine.generate(generation)
                held.push_async_callback(tokens.aclose)
                answers.append(Answer(body, generation, tokens, version.preparer.tokenizer))
                held.enter_context(app.metrics.track(answers[-1], arrival))
            reply = self.reply_type(headers["x-request-id"], version, body, answers)
            async with app.admission.until_drained():
                scores = await all_of([_prompt_scores(version.engine, p) for p in prompts])
                for index, answer in enumerate(answers):
                    answer.prompt_scores = scores[index // body.answer_count]
                await all_of([answer.start() for answer in answers])
                whole = None if body.stream else await reply.whole()
            if whole is None:
                return await _stream(reply, headers, send, app.admission)
        return await _send_json(whole, headers, request, send)


def _check_size(body: Body, prompts: list[Prepared]) -> None:
    """Refuse a request whose echoed prompts would have too many scores."""
    tokens = body.answer_count * sum(len(p.sent) for p in prompts if p.scoring)
    if (count := tokens * (1 + (body.logprob_count or 0))) > MAX_PROMPT_SCORES:
        message = f"The prompts would have {count} scores, and a reply holds {MAX_PROMPT_SCORES}."
        raise field_error("logprobs", message)


def _nth(prepared: Prepared, number: int) -> Prepared:
    """Return the generation of one of a prompt's answers, each of which has the next seed."""
    if prepared.seed is None or not number:
        return prepared
    return replace(prepared, seed=(prepared.seed + number) % 2**64)


async def _prompt_scores(engine: Engine, prepared: Prepared) -> list[ScoredToken]:
    """Return the prompt's tokens but the first with their scores, if those are wanted."""
    scores: dict[int, ScoredToken] = {}
    for generation, positions in prepared.scoring:
        scores |= zip(positions, await engine.score(generation, positions), strict=True)
    return [scores[position] for position in sorted(scores)]


def _json(value: Json) -> str:
    # In ASCII, because some clients split a stream at every line break that Unicode has.
    return json.dumps(value, separators=(",", ":"))


async def _send_json(reply: Json, headers: dict[str, str], request: Request, send: Send) -> None:
    response = Response(_json(reply), 200, headers, "application/json")
    await response(request.scope, request.receive, send)


async def read_body(
    request: Request, limit: int, make_room: Callable[[int], None] | None = None
) -> bytes:
    """Return a request's body. Refuse one that is slow, over `limit` bytes, or has no room."""

    def admit(size: int) -> None:
        if size > limit:
            raise HTTPException(413, f"The body is larger than {limit} bytes.")
        if make_room is not None:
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
        async with admission.until_drained(), aclosing(reply.events()) as events:
            async for event in events:
                await write(event_text(event))
    except Exception as error:
        # The status has been sent, so the stream itself must say so.
        for answer in reply.answers:
            answer.finish_reason = answer.finish_reason or "error"
        await write("".join(map(event_text, reply.failure(Failure.of(error)))))
    await write(reply.last_event, more=False)


def event_text(event: Json) -> str:
    """Return one server-sent event. It is named after its `type`, if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_json(event)}\n\n"
