"""Put our application inside vLLM, as the plugin that `VLLM_PLUGINS=mediator` loads.

If importing this file failed, vLLM would go on and serve the bare centre. So all else is imported
once the plugin runs. Exports name `RequirePlugin` by its path, so this file must stay where it is.
"""

import asyncio
import os
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from mediator_hf.runtime.errors import MediatorError, OptionError

# vLLM's other POST routes would answer from the centre, with no expert.
VLLM_POSTS = ("/tokenize", "/detokenize", "/ping")
SEVERAL_SERVERS = "vLLM has several API servers, and a request would reload only one. Send SIGHUP."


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
        from mediator_hf.serving.api.errors import Failure

        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        answers = scope.get("method") == "POST" and path not in VLLM_POSTS
        if answers or path == "/" or path.startswith(("/v1/models", "/playground/")):
            app = self.application
            if path == "/reload" and self.has_siblings:
                app = app.refusal(scope) or app.error(Failure(SEVERAL_SERVERS, 409))
        else:
            app = self.application.refusal(scope) or vllm_app
        await app(scope, receive, send)

    async def init_state(self, engine_client: Any, state: Any, args: Namespace) -> None:
        """Build the application once vLLM's engine runs. Stop vLLM if that fails."""
        try:
            self.application = await _application(engine_client, args)
            self.has_siblings = engine_client.vllm_config.parallel_config._api_process_count > 1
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


def _operation(args: Namespace) -> Any:
    """Return how the server is to be run, by vLLM's flags and our environment variables."""
    from mediator_hf.serving.api.access import API_KEY_VARIABLE, Access, is_loopback
    from mediator_hf.serving.operation import MAX_REQUESTS, Operation
    from mediator_hf.serving.route_log import RouteLog

    from . import launch

    keys = [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]
    if (keys_file := os.environ.get(launch.KEYS_VARIABLE) or None) and keys:
        raise OptionError(
            f"vLLM's own check of its key would turn away those in {launch.KEYS_VARIABLE}. Give "
            f"the main key as {API_KEY_VARIABLE}."
        )
    keys = keys or [*filter(None, [os.environ.get(API_KEY_VARIABLE)])]
    host = "localhost" if args.uds else args.host or ""
    if not keys and os.environ.get(launch.NO_KEY_VARIABLE) != "1" and not is_loopback(host):
        raise OptionError(
            f"other machines can reach {host or 'every address'}, so pass --api-key, or --host "
            f"127.0.0.1. To let anyone use the server, set {launch.NO_KEY_VARIABLE}=1."
        )
    names = [*os.environ.get(launch.HOSTS_VARIABLE, "").split(","), *args.allowed_origins]
    hosts = [name for name in names if name not in ("", "*")]
    access = Access.for_address(host, keys, not keys, hosts, keys_file)
    log = os.environ.get(launch.LOG_VARIABLE)
    most: Any = os.environ.get(launch.REQUESTS_VARIABLE) or str(MAX_REQUESTS)
    return Operation(
        access, RouteLog(log) if log else None, int(most) if most.isdecimal() else most
    )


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
    """Check vLLM and the export, and return the application for them."""
    from prometheus_client import REGISTRY

    from mediator_hf.serving.api.app import Application
    from mediator_hf.serving.api.listening import reload_at_sighup

    from .engine import GRAMMAR_BACKEND
    from .launch import SOURCE_VARIABLE, check_version
    from .loader import VllmLoader

    check_version()
    operation = _operation(args)
    if client is None:
        raise OptionError("the plugin needs vLLM's engine, which this server lacks")
    # Left to choose, vLLM might read our grammars with a library that ignores their options.
    if (structured := client.vllm_config.structured_outputs_config).backend == "auto":
        structured.backend = GRAMMAR_BACKEND
    export, names = Path(args.model).absolute(), args.served_model_name or [args.model]
    loader = VllmLoader(os.environ.get(SOURCE_VARIABLE) or str(export), names, client, export)
    application = Application(await asyncio.to_thread(loader.first), operation, loader)
    REGISTRY.register(application.metrics.registry)
    reload_at_sighup(application)
    return application
