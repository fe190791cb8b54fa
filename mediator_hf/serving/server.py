"""Check `serve`'s options, load a merged model, and answer requests until interrupted."""

import importlib.util
import math
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import choice, user_path

from .api.access import API_KEY_VARIABLE, Access
from .engines.launching import exiting_on_sigterm, flag_name, stopped
from .engines.vllm.launch import serve_on_vllm
from .operation import MAX_REQUESTS, Operation
from .route_log import RouteLog

if TYPE_CHECKING:
    from .loading import Loader

ENGINES = ("transformers", "vllm", "llama.cpp")
DTYPES = ("auto", "float32", "bfloat16", "float16")
LIBRARIES = ("llguidance", "openai", "prometheus_client", "starlette", "uvicorn")
# Kubernetes kills a server 30 seconds after it has asked it to stop.
DRAIN_SECONDS = 25


def serve(
    model: str | Path,
    *,
    served_name: str | None = None,
    engine: str = "transformers",
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
    quantization: str | None = None,
    kv_cache_tokens: int | None = None,
    expert_memory: int | str | None = None,
    api_key: str | None = None,
    no_api_key: bool = False,
    keys: str | Path | None = None,
    allowed_hosts: Sequence[str] = (),
    route_log: str | Path | None = None,
    max_requests: int = MAX_REQUESTS,
    drain_seconds: float = DRAIN_SECONDS,
    engine_flags: Sequence[str] = (),
) -> None:
    """Serve until interrupted. A request names an expert, or the merge by its `served_name`, which
    by default is `model` as it is given here. POST /reload or SIGHUP loads `model` again.

    For vllm and llama.cpp, `model` may be an export, and `engine_flags` go to the engine's server.
    A `host` other than loopback needs an `api_key`, or else `no_api_key`. `keys` is a YAML file of
    further keys that may use only some experts. On loopback, the Host and Origin of a request must
    name the server or one of `allowed_hosts`. Each prompt and its route are added to the file
    `route_log`. Requests beyond `max_requests` get status 429. After a signal to stop, answers have
    `drain_seconds` to finish. With `expert_memory`, such as "2GB", each expert is loaded when a
    request needs it, and the least used make room for it.
    """
    _check_engine(engine, engine_flags, device, dtype, kv_cache_tokens, expert_memory)
    access = Access.for_address(host, _main_keys(engine, api_key), no_api_key, allowed_hosts, keys)
    if not (isinstance(drain_seconds, int | float) and 0 <= drain_seconds < math.inf):
        raise OptionError(f"drain_seconds is a number from 0 up; got {drain_seconds!r}")
    flags = [*map(str, engine_flags)]
    name = _name(model, served_name, flags)
    operation = Operation(access, None if route_log is None else RouteLog(route_log), max_requests)
    # The loaders import the `serve` extra, whose absence must get a plain error first.
    if engine == "transformers":
        from .engines.transformers.loader import TransformersLoader

        loader = TransformersLoader(
            model, name, device, dtype, quantization, kv_cache_tokens, expert_memory
        )
        _listen(loader, operation, host, port, drain_seconds)
    elif engine == "vllm":
        _check_address(host, port)
        ours = [f"--host={host}", f"--port={port}"]
        if dtype != "auto":
            ours.append(f"--dtype={dtype}")
        if quantization is not None:
            ours.append(f"--quantization={quantization}")
        with exiting_on_sigterm():
            serve_on_vllm(model, name, [*ours, *flags], operation, drain_seconds)
    else:
        from .engines.llama_cpp.launch import SERVER, LlamaCppLoader

        llama = LlamaCppLoader(model, name, flags, quantization)
        with exiting_on_sigterm():
            _listen(llama, operation, host, port, drain_seconds, until=llama.has_stopped.wait)
        if llama.stopped_process is not None:
            raise stopped(SERVER, llama.stopped_process)


def _name(model: str | Path, served_name: str | None, flags: Sequence[str]) -> str:
    """Return the name by which requests ask for the merge."""
    if served_name is None:
        return str(user_path(model)) if str(model).startswith("~") else str(model)
    if not (isinstance(served_name, str) and served_name.strip() and served_name.isprintable()):
        raise OptionError(f"served_name must be a line of text; got {served_name!r}")
    if "--served-model-name" in map(flag_name, flags):
        raise OptionError("--served-name and --served-model-name were both given; drop one of them")
    return served_name


def _check_engine(
    engine: str,
    flags: Sequence[str],
    device: str,
    dtype: str,
    cache_tokens: int | None,
    expert_memory: object,
) -> None:
    """Refuse an engine that cannot be started, and the options that it would not read."""
    if engine not in ENGINES:
        raise OptionError(f"engine: {choice(engine, ENGINES)}")
    libraries = [*LIBRARIES, "aiohttp"] if engine == "llama.cpp" else LIBRARIES
    if not all(map(importlib.util.find_spec, libraries)):
        raise OptionError("serving needs the `serve` extra: in the clone, pip install '.[serve]'")
    if dtype not in DTYPES:
        raise OptionError(f"dtype is one of {', '.join(DTYPES)}; got {dtype!r}")
    if isinstance(flags, str):
        raise OptionError("engine_flags is a list, with an item for each flag and each value")
    if engine == "transformers":
        if flags:
            raise OptionError(f"only --engine vllm and llama.cpp take other flags, as {flags[0]}")
        return
    given = {
        "--device": device != "auto",
        "--kv-cache-tokens": cache_tokens is not None,
        "--expert-memory": expert_memory is not None,
        "--dtype": dtype != "auto" and engine == "llama.cpp",
    }
    if unused := [flag for flag in given if given[flag]]:
        raise OptionError(f"{unused[0]} is not for --engine {engine}; use that engine's own flags")


def _main_keys(engine: str, api_key: str | None) -> list[str]:
    """Return the main key in a list, from the environment if none is given."""
    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE)
    if api_key is None and engine == "vllm":
        api_key = os.environ.get("VLLM_API_KEY") or None
    return [] if api_key is None else [api_key]


def _check_address(host: str, port: int) -> None:
    """Refuse an address that is taken. uvicorn would find out only after the model has loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise OptionError(f"cannot listen on {host}, port {port}: {error}") from error


def _listen(
    loader: "Loader",
    operation: Operation,
    host: str,
    port: int,
    drain_seconds: float,
    until: Callable[[], object] | None = None,
) -> None:
    """Load the first version, and answer requests until a signal arrives or `until` returns."""
    from .api.app import Application
    from .api.listening import DrainingServer

    _check_address(host, port)
    with closing(Application(loader.first(), operation, loader)) as app:
        server = DrainingServer(app, drain_seconds, host=host, port=port)

        def watch() -> None:
            if until is not None:
                until()
                server.should_exit = True

        threading.Thread(target=watch, daemon=True).start()
        with suppress(KeyboardInterrupt):
            server.run()
