"""Hold the options of `serve` that say how the server is run, whichever engine it has."""

from dataclasses import dataclass, field

from mediator_hf.runtime.errors import OptionError

from .api.access import Access
from .route_log import RouteLog

MAX_REQUESTS = 1024


@dataclass(frozen=True)
class Operation:
    """Who may use the server, where routes are logged, and how many answers may be under way."""

    access: Access = field(default_factory=Access)
    route_log: RouteLog | None = None
    max_requests: int = MAX_REQUESTS

    def __post_init__(self) -> None:
        if type(self.max_requests) is not int or self.max_requests < 1:
            given = self.max_requests
            raise OptionError(f"max_requests is a whole number from 1 up; got {given!r}")
