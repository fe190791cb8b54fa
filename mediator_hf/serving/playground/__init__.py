"""Serve the playground, which is a page at `/` for trying the router.

The files in `static/` are sent as they are, and hold no data, so they need no key. The page reads
what `summary.py` says of the merge, and otherwise uses the API as any client does.
"""

from collections.abc import Callable
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from mediator_hf.serving.version import Served

from .summary import summary

STATIC = Path(__file__).with_name("static")
# A browser runs a module only under the right type, which a system's own table may not give.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# The last two make the browser refuse any code of ours that would turn text into markup.
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def routes(served: Callable[[Request], Served]) -> list[BaseRoute]:
    """Return the playground's paths. `served` describes the merge as a request's key may see it."""
    files = {
        path.name: (path.read_bytes(), MEDIA_TYPES[path.suffix])
        for path in STATIC.iterdir()
        if path.suffix in MEDIA_TYPES
    }

    async def send_file(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=HEADERS, media_type=media_type)

    async def send_summary(request: Request) -> Response:
        content = summary(served(request)).model_dump_json()
        return Response(content, headers=HEADERS, media_type="application/json")

    return [
        Route("/", send_file),
        Route("/playground/static/{name}", send_file),
        Route("/playground/merge", send_summary),
    ]
