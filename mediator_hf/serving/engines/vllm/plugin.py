"""Put our application inside vLLM, as the plugin that `VLLM_PLUGINS=mediator` loads.

If importing this file failed, vLLM would go on and serve the bare centre. So all else is imported
once the plugin runs. Exports name `RequirePlugin` by its path, so this file must stay where it is.
"""

import asyncio
import os
import sys
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from mediator_hf.runtime.errors import MediatorError, OptionError

# vLLM's other POST routes would answer from the centre, with no expert.
VLLM_POSTS = ("/tokenize", "/detokenize", "/ping")


class Plugin:
    """The entry point. vLLM calls `attach_router` as it builds its app, and then `init_state`."""

    name, required_tasks = "mediator", None

    def attach_router(self, app: Any) -> None:
        """Take over vLLM's requests as its innermost middleware, so that its CORS settings
        apply."""
        app.state.mediator_plugin = self
        app.add_middleware(lambda app: partial(self._handle, app))

    async def _handle(self, vllm_app: Any, scope: Any, receive: Any, send: Any) -> None:
        """Answer a request, or pass it to vLLM if it asks for no text and is allowed."""
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        answers = scope.get("method") == "POST" and path not in VLLM_POSTS
        if answers or path == "/" or path.startswith(("/v1/models", "/playground/")):
            app = self.application
        else:
            app = self.application.refusal(scope) or vllm_app
        await app(scope, receive, send)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        """Build the application once vLLM's engine runs. Stop vLLM if that fails."""
        try:
            self.application = await _application(engine_client, args)
            _drain_before_shutdown(engine_client, self.application)
        except MediatorError as error:
            raise SystemExit(f"mediator: error: {error}") from None


class RequirePlugin:
    """A middleware that stops a vLLM without the plugin. An export's vllm.yaml names it."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if hasattr(scope["app"].state, "mediator_plugin"):
            return await self.app(scope, receive, send)
        message = "mediator: error: no expert would answer. Set VLLM_PLUGINS=mediator."
        if scope["type"] != "lifespan":
            raise OptionError(message)
        await receive()
        return await send({"type": "lifespan.startup.failed", "message": message})


def _access(args: Namespace) -> Any:
    """Return the rules of access that vLLM's flags and our environment variables give."""
    from mediator_hf.serving.api.access import Access, is_loopback

    from .launch import HOSTS_VARIABLE, NO_KEY_VARIABLE

    keys = [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]
    host, no_key = "localhost" if args.uds else args.host or "", os.environ.get(NO_KEY_VARIABLE)
    if not keys and no_key != "1" and not is_loopback(host):
        raise OptionError(
            f"other machines can reach {host or 'every address'}, so pass --api-key, or --host "
            f"127.0.0.1. To let anyone use the server, set {NO_KEY_VARIABLE}=1."
        )
    names = [*os.environ.get(HOSTS_VARIABLE, "").split(","), *args.allowed_origins]
    return Access.for_address(host, keys, not keys, [n for n in names if n not in ("", "*")])


def _drain_before_shutdown(client: Any, application: Any) -> None:
    """Let answers finish first when, on a signal, vLLM stops its engine from another thread."""
    from mediator_hf.serving.engines.launching import LAST_WORDS_SECONDS

    loop, loop_thread, stop = asyncio.get_running_loop(), threading.get_ident(), client.shutdown

    def shutdown(timeout: float | None = None) -> None:
        if threading.get_ident() != loop_thread and loop.is_running():
            draining = application.admission.drain(max((timeout or 0) - LAST_WORDS_SECONDS, 0))
            asyncio.run_coroutine_threadsafe(draining, loop).result()
        stop(timeout=timeout)

    client.shutdown = shutdown


async def _application(client: Any, args: Namespace) -> Any:
    """Check vLLM and the export, load the adapters, and return the application for them."""
    from prometheus_client import REGISTRY

    from mediator_hf.exporting.manifest import Manifest
    from mediator_hf.serving.api.app import Application
    from mediator_hf.serving.export_preparation import ExportPreparer
    from mediator_hf.serving.version import Version

    from .engine import TITLE, VllmEngine
    from .launch import check_lora_config, check_version
    from .rounding import normalised, rounded_route, rounded_weights

    check_version()
    access = _access(args)
    if client is None:
        raise OptionError("the plugin needs vLLM's engine, which this server lacks")
    folder, names = Path(args.model).absolute(), args.served_model_name or [args.model]
    manifest = Manifest.read(folder, "vllm")
    check_lora_config(client.vllm_config.lora_config, manifest, folder)
    preparer = ExportPreparer(names, folder, TITLE, client.model_config.max_model_len)
    blend, steps = preparer.config.fallback_blend, manifest.blend_steps
    preparer.rounded = lambda route: rounded_route(route, blend, steps)
    engine = VllmEngine(client, folder, manifest)
    await engine.start([rounded_weights(normalised(blend), blend, steps)] if blend else [])
    for note in preparer.notes():
        print(note, file=sys.stderr, flush=True)
    application = Application(Version(folder, preparer, engine), access)
    REGISTRY.register(application.metrics.registry)
    return application
