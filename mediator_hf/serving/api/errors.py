"""Give every failure the status and the JSON that OpenAI's API would."""

import logging
from typing import NamedTuple

from mediator_hf.runtime.errors import ExpertError, OptionError, RouteError

from .fields import Json

logger = logging.getLogger(__name__)

FAILED = "The server failed on this request. Its log has the cause."
CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class RequestError(OptionError):
    """A request is at fault in its field `param`. Programs tell the cause by the `code`."""

    def __init__(
        self, message: str, param: str | None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def field_error(param: str, message: str) -> RequestError:
    """Return an error whose message starts with the name of the field."""
    return RequestError(f"{param}: {message}", param)


class Failure(NamedTuple):
    """All that a client is told of an error."""

    message: str
    status: int
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Explain an error. One that is not the request's fault is logged and kept private."""
        # `serve` checks its rules of access before it knows that the extra is installed.
        from starlette.exceptions import HTTPException

        if isinstance(error, HTTPException):
            return cls(error.detail, error.status_code)
        if isinstance(error, RequestError):
            return cls(str(error), error.status, error.param, error.code)
        if isinstance(error, OptionError | RouteError):
            return cls(str(error), 400)
        if isinstance(error, ExpertError):
            # Its cause may name paths and addresses, so only the log has that.
            logger.error("%s %s", error, error.__cause__ or "")
            return cls(str(error), 503, code="expert_unavailable")
        logger.error("A request failed.", exc_info=error)
        return cls(FAILED, 500)

    @property
    def body(self) -> Json:
        """The reply's JSON. OpenAI's clients read `error`, and transformers' read `detail`."""
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        error = {
            "message": self.message,
            "type": "server_error" if self.status >= 500 else kind,
            "param": self.param,
            "code": self.code or CODES.get(self.status),
        }
        return {"error": error, "detail": self.message}
