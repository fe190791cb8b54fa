"""Build the HTTP application, which puts OpenAI's paths in front of a version of the merge."""

import asyncio
import logging
import sys
from contextlib import suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mediator_hf.notes import one_line
from mediator_hf.runtime.errors import MediatorError
from mediator_hf.runtime.wording import LISTED_NAMES, some
from mediator_hf.serving import playground
from mediator_hf.serving.loading import Loader
from mediator_hf.serving.operation import Operation
from mediator_hf.serving.reloading import Versions
from mediator_hf.serving.version import Served, Version

from .admission import STOPPING, Admission
from .endpoint import AnswerEndpoint, RouteEndpoint, event_text, read_body
from .errors import Failure, RequestError
from .fields import Json
from .metrics import Metrics
from .models import chosen_names, model_entries
from .replies import ChatReply, CompletionReply, Reply
from .requests import Body, ChatBody, CompletionBody, ResponseBody, revision_in
from .responses import ResponseReply

logger = logging.getLogger(__name__)

ENDPOINTS: dict[str, tuple[type[Body], type[Reply]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponseBody, ResponseReply),
}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
MAX_RELOAD_BYTES = 1024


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
    """The ASGI application. It answers from the `first` version, and then from the `loader`'s."""

    def __init__(self, first: Version, operation: Operation, loader: Loader | None = None) -> None:
        self.versions, self.access = Versions(first, loader), operation.access
        self.route_log, self.metrics = operation.route_log, Metrics()
        self.admission = Admission(first.max_body_bytes, operation.max_requests)
        # Large bodies are tokenised in turn, so that they cannot take every thread from small ones.
        self.large_bodies = asyncio.Lock()
        self._reloading = asyncio.Lock()
        self._signalled: set[asyncio.Task[None]] = set()
        self._announce_version()
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/load_model", self._load_model, methods=["POST"]),
                Route("/metrics", self._metrics),
                Route("/reload", self._reload, methods=["POST"]),
                Route("/v1/models", self._models, methods=["GET", "OPTIONS"]),
                Route("/v1/models/{name:path}", self._model),
                Route("/v1/route", RouteEndpoint(self), methods=["POST"]),
                *(
                    Route(path, AnswerEndpoint(self, *types), methods=["POST"])
                    for path, types in ENDPOINTS.items()
                ),
                *playground.routes(self.served),
            ],
            exception_handlers={HTTPException: self._refuse, MediatorError: self._refuse},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await (self.refusal(scope) or self.app)(scope, receive, send)

    @property
    def version(self) -> Version:
        """The version that a new request gets."""
        return self.versions.current

    def refusal(self, scope: Scope) -> Response | None:
        """Return the reply to a request that may not use the server, or None if it may."""
        if scope["type"] == "lifespan" or not (refused := self.access.refusal(scope)):
            return None
        status, message = refused
        return self.error(Failure(message, status))

    def error(self, failure: Failure) -> Response:
        """Count an error, and return its reply."""
        self.metrics.errors.labels(failure.status).inc()
        return Refusal(failure.body, failure.status, ERROR_HEADERS.get(failure.status))

    def served(self, request: Request) -> Served:
        """Describe the version that is being served, as a request's key may see it."""
        return self.version.served(self._key_experts(request))

    async def reload(self, revision: str | None = None) -> Json:
        """Read the file of keys again, and load any new version. Raise RequestError if refused."""
        async with self._reloading:
            if self.admission.deadline is not None:
                raise RequestError(STOPPING, None, status=503)
            earlier = self.version.fingerprint
            try:
                # A key that was withdrawn stops working, whatever becomes of the version.
                self.access = await asyncio.to_thread(self.access.with_keys_read)
                await self.versions.reload(revision)
            except Exception as error:
                self.metrics.reloads.labels("refused").inc()
                raise _refused_reload(error, earlier) from None
            changed = self.version.fingerprint != earlier
            self.metrics.reloads.labels("changed" if changed else "unchanged").inc()
            self._announce_version()
            return self.version.about | {"previous": earlier, "changed": changed}

    def reload_soon(self) -> None:
        """Start a reload, for a signal. One that is still waiting will see the same files."""

        async def reload() -> None:
            # Its outcome has been printed and counted.
            with suppress(RequestError):
                await self.reload()

        if len(self._signalled) < 2:
            self._signalled.add(task := asyncio.create_task(reload()))
            task.add_done_callback(self._signalled.discard)

    def close(self) -> None:
        """Release every version, once the server has stopped."""
        self.versions.close()

    def _announce_version(self) -> None:
        version = self.version
        experts = version.preparer.config.expert_names
        self.metrics.show_version(version.fingerprint, experts, version.paged_experts)
        lines = [f"Serving {version.preparer.name}, version {version.fingerprint}."]
        for key in self.access.limited:
            if absent := sorted({*key.experts} - {*experts}):
                listed = some(absent, LISTED_NAMES)
                lines.append(f"The key {key.name} lists {listed}, which it lacks.")
        # SIGHUP may also mean that the terminal has gone.
        with suppress(OSError):
            print(*lines, sep="\n", file=sys.stderr, flush=True)

    def _key_experts(self, request: Request) -> tuple[str, ...] | None:
        key = self.access.caller(request.scope)
        return None if key is None else key.experts

    async def _refuse(self, request: Request, error: Any) -> Response:
        refusal = self.error(Failure.of(error))
        refusal.headers.update(getattr(error, "headers", None) or {})
        return refusal

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def _load_model(self, request: Request) -> Response:
        """Say that the model is ready, which `transformers chat` waits for."""
        event = {"status": "ready", "model": self.version.preparer.name, "cached": True}
        return Response(event_text(event), media_type="text/event-stream")

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _reload(self, request: Request) -> Response:
        revision = revision_in(await read_body(request, MAX_RELOAD_BYTES))
        return JSONResponse(await self.reload(revision))

    async def _models(self, request: Request) -> Response:
        names = self.version.preparer.chooser.names(self._key_experts(request))
        listed, has_more = chosen_names(names, request.query_params)
        entries = model_entries(self.version, listed)
        return JSONResponse({"object": "list", "data": entries, "has_more": has_more})

    async def _model(self, request: Request) -> Response:
        names = self.version.preparer.chooser.names(self._key_experts(request))
        if (name := request.path_params["name"]) not in names:
            message = "No model has this name. /v1/models lists them."
            raise RequestError(message, "model", "model_not_found", 404)
        return JSONResponse(model_entries(self.version, [name])[0])


def _refused_reload(error: Exception, fingerprint: str) -> RequestError:
    """Log why a reload failed, and return the error for its caller."""
    is_named = isinstance(error, MediatorError)
    cause = one_line(str(error), 2000) if is_named else "The server's log has the cause."
    message = f"The reload was refused, and version {fingerprint} goes on. {cause}"
    logger.error("%s", message, exc_info=None if is_named else error)
    if isinstance(error, RequestError):
        return error
    return RequestError(message, None, "reload_refused", 409)
