"""The endpoint plugin that `VLLM_PLUGINS=mediator vllm serve EXPORT` loads.

If importing this file failed, vLLM would go on and serve the bare centre. So all else is imported
once the plugin runs.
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
    name, required_tasks = "mediator", None

    def attach_router(self, app: Any) -> None:
        """As the innermost middleware, so that vLLM's CORS settings apply."""
        app.state.mediator_plugin = self
        app.add_middleware(lambda app: partial(self._handle, app))

    async def _handle(self, vllm_app: Any, scope: Any, receive: Any, send: Any) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        answers = scope.get("method") == "POST" and path not in VLLM_POSTS
        if answers or path.startswith("/v1/models"):
            app = self.application
        else:
            app = self.application.refusal(scope) or vllm_app
        await app(scope, receive, send)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        try:
            self.application = await _application(engine_client, args)
            _drain_before_shutdown(engine_client, self.application)
        except MediatorError as error:
            raise SystemExit(f"mediator: error: {error}") from None


class RequirePlugin:
    """An export's vllm.yaml names this middleware, since vLLM alone would serve the bare centre."""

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
    """On a signal, vLLM stops its engine from another thread, and then drops its connections."""
    from mediator_hf.serving.engines.launching import LAST_WORDS_SECONDS

    loop, loop_thread, stop = asyncio.get_running_loop(), threading.get_ident(), client.shutdown

    def shutdown(timeout: float | None = None) -> None:
        if threading.get_ident() != loop_thread and loop.is_running():
            draining = application.admission.drain(max((timeout or 0) - LAST_WORDS_SECONDS, 0))
            asyncio.run_coroutine_threadsafe(draining, loop).result()
        stop(timeout=timeout)

    client.shutdown = shutdown


async def _application(client: Any, args: Namespace) -> Any:
    from prometheus_client import REGISTRY

    from mediator_hf.exporting.manifest import Manifest
    from mediator_hf.serving.api.app import Application
    from mediator_hf.serving.export_preparation import ExportPreparer

    from .engine import VllmEngine
    from .launch import check_lora_config, check_version
    from .rounding import rounded_route

    check_version()
    access = _access(args)
    if client is None:
        raise OptionError("the plugin needs vLLM's engine, which this server lacks")
    folder, names = Path(args.model).absolute(), args.served_model_name or [args.model]
    manifest = Manifest.read(folder, "vllm")
    check_lora_config(client.vllm_config.lora_config, manifest, folder)
    preparer = ExportPreparer(names, folder, "vLLM", client.model_config.max_model_len)
    blend = preparer.config.fallback_blend
    preparer.rounded = lambda route: rounded_route(route, blend, manifest.blend_steps)
    engine = VllmEngine(client, folder, manifest)
    shares = {name: own / sum(blend.values()) for name, own in (blend or {}).items()}
    await engine.start([preparer.rounded(shares)] if shares else [])
    for note in preparer.notes():
        print(note, file=sys.stderr, flush=True)
    application = Application(preparer, engine, access)
    REGISTRY.register(application.metrics.registry)
    return application
