"""Rewrites requests for transformers' server, which knows one model and its one set of settings."""

import json
from dataclasses import dataclass
from typing import Any

from mediator_hf.runtime.errors import OptionError

GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
# The server passes the model's values for these as if the request had chosen them.
UNSET = dict.fromkeys(("do_sample", "temperature", "top_k", "top_p"))


@dataclass(frozen=True)
class ServedModels:
    """`max_new_tokens` is the server's own default, which a request's own config would replace."""

    merge: str
    experts: list[str]
    routes: bool
    max_new_tokens: int

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.merge] * self.routes + self.experts))

    def listing(self) -> dict[str, Any]:
        entry = {"object": "model", "created": 0, "owned_by": "", "status": {"value": "loaded"}}
        return {"object": "list", "data": [{"id": name, **entry} for name in self.names]}

    def rewritten(self, body: dict[str, Any]) -> dict[str, Any]:
        """The request for the one model that the server has loaded."""
        name, settings = body.get("model"), {"max_new_tokens": self.max_new_tokens, **UNSET}
        try:
            settings |= {**json.loads(body.get("generation_config") or "{}")}
        except (TypeError, ValueError) as error:
            raise OptionError(
                "generation_config must be a string that holds a JSON object."
            ) from error
        choices = f"Set `model` to one of: {', '.join(self.names)}."
        if name not in (None, self.merge, *self.experts):
            raise OptionError(f"Unknown model {name!r}. {choices}")
        if name not in self.experts and not self.routes:
            raise OptionError(f"{self.merge} has no router to choose an expert. {choices}")
        if name in self.experts and not (name == self.merge and self.routes):
            settings["route"] = name
        return body | {"model": self.merge, "generation_config": json.dumps(settings)}


class ExpertRequests:
    """ASGI middleware, so that streams and disconnections pass through it untouched."""

    def __init__(self, app: Any, models: ServedModels) -> None:
        self.app, self.models = app, models

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.requests import ClientDisconnect, Request
        from starlette.responses import JSONResponse

        method, path = scope.get("method"), scope.get("path")
        if (method, path) == ("GET", "/v1/models"):
            return await JSONResponse(self.models.listing())(scope, receive, send)
        if method != "POST" or path not in GENERATING:
            return await self.app(scope, receive, send)
        try:
            body = await Request(scope, receive).json()
            if not isinstance(body, dict):
                raise OptionError("The request must be a JSON object.")
            content = json.dumps(self.models.rewritten(body)).encode()
        except ClientDisconnect:
            return None
        except (OptionError, ValueError) as error:
            # OpenAI's clients show `error.message`. The server's own refusals have `detail`.
            fault = {"message": str(error), "type": "invalid_request_error"}
            refusal = JSONResponse({"error": fault, "detail": str(error)}, 400)
            return await refusal(scope, receive, send)
        unread = [{"type": "http.request", "body": content}]

        async def replay() -> Any:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)
