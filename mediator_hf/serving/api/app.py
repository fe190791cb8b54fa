"""The HTTP application: OpenAI's endpoints in front of a preparer and any engine."""

import asyncio
import json
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, nullcontext, suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mediator_hf.runtime.errors import OptionError, RouteError
from mediator_hf.serving.engines.engine import Engine, Generation
from mediator_hf.serving.preparation import Preparer

from .access import Access
from .admission import LARGE_BODY_BYTES, Admission
from .answer import Answer
from .fields import Json
from .metrics import Metrics
from .parsing import MessageParser, response_template
from .replies import ChatReply, CompletionReply, Reply, error_body
from .requests import (
    Body,
    ChatBody,
    CompletionBody,
    ConversationBody,
    ResponseBody,
    UnknownFieldError,
)
from .responses import ResponseReply
from .text import AnswerText

logger = logging.getLogger(__name__)

ENDPOINTS: dict[str, tuple[type[Body], type[Reply]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponseBody, ResponseReply),
}
UPLOAD_SECONDS = 60
# A body may have so many bytes for each token of the context, or the minimum if that is more.
BODY_BYTES_PER_TOKEN, MIN_BODY_BYTES = 16, 2**20
FAILED = "The server failed on this request. Its log has the cause."


class Refusal(JSONResponse):
    """uvicorn keeps an unread part of a body for as long as the client holds its connection, so
    this takes that part first."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that waits for leave to send its body has sent none, and this would give it.
        if b"expect" not in dict(scope["headers"]):
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await receive()
        await super().__call__(scope, receive, send)


class Application:
    def __init__(self, preparer: Preparer, engine: Engine, access: Access | None = None) -> None:
        self.preparer, self.engine, self.access = preparer, engine, access or Access()
        self.metrics = Metrics(preparer.experts)
        self.template = response_template(preparer.tokenizer, preparer.text_config)
        self.max_bytes = max(MIN_BODY_BYTES, BODY_BYTES_PER_TOKEN * preparer.context)
        self.admission = Admission(self.max_bytes)
        # They are tokenised in turn, so that they cannot take every thread from the small ones.
        self.large_bodies = asyncio.Lock()
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/load_model", self._load_model, methods=["POST"]),
                Route("/metrics", self._metrics),
                Route("/v1/models", self._models, methods=["GET", "OPTIONS"]),
                Route("/v1/models/{name:path}", self._model),
                *(
                    Route(path, Endpoint(self, *own), methods=["POST"])
                    for path, own in ENDPOINTS.items()
                ),
            ],
            exception_handlers={HTTPException: self._refuse},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.refusal(scope) or self.app)(scope, receive, send)

    def refusal(self, scope: Scope) -> Response | None:
        """The reply to a request that may not use the server."""
        if scope["type"] == "lifespan" or not (refused := self.access.refusal(scope)):
            return None
        status, message = refused
        response = self.error(message, status)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def error(self, message: str, status: int) -> Response:
        self.metrics.errors.labels(status).inc()
        return Refusal(error_body(message, status), status)

    async def _refuse(self, request: Request, error: Any) -> Response:
        refusal = self.error(error.detail, error.status_code)
        refusal.headers.update(error.headers or {})
        return refusal

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _load_model(self, request: Request) -> Response:
        """`transformers chat` waits for this event."""
        event = {"status": "ready", "model": self.preparer.name, "cached": True}
        return Response(_event(event), media_type="text/event-stream")

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*map(_model_entry, self.preparer.names)]})

    async def _model(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self.preparer.names:
            raise HTTPException(404, "No model has this name. /v1/models lists them.")
        return JSONResponse(_model_entry(name))

    def answer(
        self, body: Body, generation: Generation, tokens: AsyncGenerator[int, None]
    ) -> Answer:
        tokenizer, parser = self.preparer.tokenizer, None
        chat = body if isinstance(body, ConversationBody) else None
        if chat and self.template:
            # Only the opening of the assistant's turn matters.
            opening = tokenizer.decode(generation.prompt[-64:])
            parser = MessageParser(self.template, opening, chat.tools, chat.tool_choice != "none")
        text = AnswerText(
            tokenizer,
            generation.stop,
            keep_stop=bool(body.include_stop_str_in_output),
            # A parser's marks may be special tokens.
            skip_special_tokens=parser is None,
            continues=() if chat else generation.prompt,
        )
        one_call = chat is not None and chat.parallel_tool_calls is False
        return Answer(generation, tokens, text, parser, one_call)


def _model_entry(name: str) -> Json:
    state = {"value": "loaded"}
    return {"id": name, "object": "model", "created": 0, "owned_by": "", "status": state}


class Endpoint:
    """Speaks ASGI itself, so that one block holds an answer from its start to its last byte."""

    def __init__(self, app: Application, body_type: type[Body], reply_type: type[Reply]) -> None:
        self.app, self.body_type, self.reply_type = app, body_type, reply_type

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
            refusal = app.error(*_explained(error))
        return await refusal(scope, receive, send)

    async def _answer(self, request: Request, content: bytes, send: Send) -> None:
        app, arrival = self.app, time.monotonic()
        turn = app.large_bodies if len(content) > LARGE_BODY_BYTES else nullcontext()
        async with app.admission.until_drained(), turn:
            body = await asyncio.to_thread(self.body_type.parse, content)
            generation = await app.preparer.prepare(body)
        request_id = request.headers.get("x-request-id", "")[:128] or str(uuid.uuid4())
        async with aclosing(app.engine.generate(generation)) as tokens:
            answer = app.answer(body, generation, tokens)
            reply = self.reply_type(request_id, app.preparer.name, body, answer)
            with app.metrics.track(answer, arrival):
                async with app.admission.until_drained():
                    await answer.start()
                    whole = None if body.stream else await reply.whole()
                if whole is None:
                    return await _stream(reply, send, app.admission)
        response = Response(_json(whole), 200, {"x-request-id": request_id}, "application/json")
        await response(request.scope, request.receive, send)


def _explained(error: Exception) -> tuple[str, int]:
    """Return the message and the status that a client gets for an error."""
    if isinstance(error, HTTPException):
        return error.detail, error.status_code
    if isinstance(error, OptionError | RouteError):
        return str(error), 422 if isinstance(error, UnknownFieldError) else 400
    logger.error("A request failed.", exc_info=error)
    return FAILED, 500


def _json(value: Json) -> str:
    # In ASCII, because some clients split a stream at every line break that Unicode has.
    return json.dumps(value, separators=(",", ":"))


async def _read(request: Request, limit: int, make_room: Callable[[int], None]) -> bytes:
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
    """Once the body has been read, the only message left to receive says that the client left."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()


async def _stream(reply: Reply, send: Send, admission: Admission) -> None:
    async def write(text: str, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-request-id", reply.id.encode("latin-1")),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        async with admission.until_drained():
            async for event in reply.events():
                await write(_event(event))
    except Exception as error:
        # The status has been sent, so the stream itself must say so.
        reply.answer.finish_reason = "error"
        await write("".join(map(_event, reply.failure(*_explained(error)))))
    await write(reply.last_event, more=False)


def _event(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_json(event)}\n\n"
