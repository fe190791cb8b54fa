"""Build the HTTP application, which puts OpenAI's paths in front of a preparer and an engine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mediator_hf.serving import playground
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.version import Served, Version

from .access import Access
from .admission import Admission
from .answer import Answer
from .endpoint import Endpoint, RouteEndpoint, event_text
from .errors import Failure
from .fields import Json
from .metrics import Metrics
from .parsing import MessageParser, response_template
from .replies import ChatReply, CompletionReply, Reply
from .requests import (
    Body,
    ChatBody,
    CompletionBody,
    ConversationBody,
    ResponseBody,
)
from .responses import ResponseReply
from .text import AnswerText

ENDPOINTS: dict[str, tuple[type[Body], type[Reply]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponseBody, ResponseReply),
}
# A body may have so many bytes for each token of the context, or the minimum if that is more.
BODY_BYTES_PER_TOKEN, MIN_BODY_BYTES = 16, 2**20


class Refusal(JSONResponse):
    """An error reply that first takes what has arrived of the request's body.

    uvicorn would keep that unread part for as long as the client held its connection.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A client that waits for leave to send its body has sent none, and this would give it.
        if b"expect" not in dict(scope["headers"]):
            with suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await receive()
        await super().__call__(scope, receive, send)


class Application:
    """The ASGI application, which answers from a `version` of the merge."""

    def __init__(self, version: Version, access: Access | None = None) -> None:
        self.version, self.access, preparer = version, access or Access(), version.preparer
        self.metrics = Metrics(preparer.experts)
        self.template = response_template(preparer.tokenizer, preparer.text_config)
        self.max_bytes = max(MIN_BODY_BYTES, BODY_BYTES_PER_TOKEN * preparer.context)
        self.admission = Admission(self.max_bytes)
        # Large bodies are tokenised in turn, so that they cannot take every thread from small ones.
        self.large_bodies = asyncio.Lock()
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/load_model", self._load_model, methods=["POST"]),
                Route("/metrics", self._metrics),
                Route("/v1/models", self._models, methods=["GET", "OPTIONS"]),
                Route("/v1/models/{name:path}", self._model),
                Route("/v1/route", RouteEndpoint(self), methods=["POST"]),
                *playground.routes(self.served),
                *(
                    Route(path, Endpoint(self, *types), methods=["POST"])
                    for path, types in ENDPOINTS.items()
                ),
            ],
            exception_handlers={HTTPException: self._refuse},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.refusal(scope) or self.app)(scope, receive, send)

    def refusal(self, scope: Scope) -> Response | None:
        """Return the reply to a request that may not use the server, or None if it may."""
        if scope["type"] == "lifespan" or not (refused := self.access.refusal(scope)):
            return None
        status, message = refused
        response = self.error(Failure(message, status))
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response

    def error(self, failure: Failure) -> Response:
        """Count an error, and return its reply."""
        self.metrics.errors.labels(failure.status).inc()
        return Refusal(failure.body, failure.status)

    def key_experts(self, request: Request) -> tuple[str, ...] | None:
        """Return the experts that a request's key is limited to, or None if it may use all."""
        key = self.access.limited_key(request.scope)
        return None if key is None else key.experts

    def served(self, request: Request) -> Served:
        """Describe the version that is being served, as a request's key may see it."""
        return self.version.served(self.key_experts(request))

    async def _refuse(self, request: Request, error: Any) -> Response:
        refusal = self.error(Failure.of(error))
        refusal.headers.update(error.headers or {})
        return refusal

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _load_model(self, request: Request) -> Response:
        """Say that the model is ready, which `transformers chat` waits for."""
        event = {"status": "ready", "model": self.version.preparer.name, "cached": True}
        return Response(event_text(event), media_type="text/event-stream")

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        names = self.version.preparer.names(self.key_experts(request))
        return JSONResponse({"object": "list", "data": [*map(_model_entry, names)]})

    async def _model(self, request: Request) -> Response:
        names = self.version.preparer.names(self.key_experts(request))
        if (name := request.path_params["name"]) not in names:
            raise HTTPException(404, "No model has this name. /v1/models lists them.")
        return JSONResponse(_model_entry(name))

    def answer(
        self, body: Body, generation: Generation, tokens: AsyncGenerator[int, None]
    ) -> Answer:
        """Return the reader that turns an engine's `tokens` into the message that `body` asks
        for."""
        tokenizer, parser = self.version.preparer.tokenizer, None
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
