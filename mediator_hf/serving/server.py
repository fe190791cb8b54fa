"""Check `serve`'s options, load a merged model, and answer requests until interrupted."""

import importlib.util
import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mediator_hf.devices import usable_device
from mediator_hf.registration import MediatorConfig, MediatorForCausalLM
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.validation import choice, user_path

from .api.access import API_KEY_VARIABLE, Access
from .engines.launching import exiting_on_sigterm, is_export, stopped
from .engines.quantization import quantization_config
from .engines.vllm.launch import serve_on_vllm

if TYPE_CHECKING:
    from .api.app import Application

ENGINES = ("transformers", "vllm", "llama.cpp")
DTYPES = ("auto", "float32", "bfloat16", "float16")
LIBRARIES = ("openai", "prometheus_client", "starlette", "uvicorn")
MIN_CACHE_TOKENS = 128
# Kubernetes kills a server 30 seconds after it has asked it to stop.
DRAIN_SECONDS = 25


def serve(
    model: str | Path,
    *,
    engine: str = "transformers",
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
    quantization: str | None = None,
    kv_cache_tokens: int | None = None,
    api_key: str | None = None,
    no_api_key: bool = False,
    allowed_hosts: Sequence[str] = (),
    drain_seconds: float = DRAIN_SECONDS,
    engine_flags: Sequence[str] = (),
) -> None:
    """Serve until interrupted. A request names the model as it is given here, or an expert.

    For vllm and llama.cpp, `model` may be an export, and `engine_flags` go to the engine's server.
    A `host` other than loopback needs an `api_key`, or else `no_api_key`. On loopback, the Host and
    Origin of a request must name the server or one of `allowed_hosts`. After a signal to stop,
    answers have `drain_seconds` to finish.
    """
    _check_engine(engine, engine_flags, device, dtype, kv_cache_tokens)
    access = _access(engine, host, api_key, no_api_key, allowed_hosts)
    if not (isinstance(drain_seconds, int | float) and 0 <= drain_seconds < math.inf):
        raise OptionError(f"drain_seconds is a number from 0 up; got {drain_seconds!r}")
    name = str(user_path(model)) if str(model).startswith("~") else str(model)
    flags = [*map(str, engine_flags)]
    if engine == "transformers":
        repository, options = _checked(model, device, dtype, quantization, kv_cache_tokens)
        _check_address(host, port)
        with _transformers_application(repository, name, options, kv_cache_tokens, access) as app:
            _listen(app, host, port, drain_seconds)
    elif engine == "vllm":
        _check_address(host, port)
        ours = [f"--host={host}", f"--port={port}"]
        if dtype != "auto":
            ours.append(f"--dtype={dtype}")
        if quantization is not None:
            ours.append(f"--quantization={quantization}")
        with exiting_on_sigterm():
            serve_on_vllm(model, name, [*ours, *flags], access, drain_seconds)
    else:
        from .engines.llama_cpp.launch import SERVER, llama_cpp_application

        _check_address(host, port)
        with (
            exiting_on_sigterm(),
            llama_cpp_application(model, name, flags, quantization, access) as (app, process),
        ):
            _listen(app, host, port, drain_seconds, until=process.wait)
            if process.poll():
                raise stopped(SERVER, process)


def _check_engine(
    engine: str, flags: Sequence[str], device: str, dtype: str, cache_tokens: int | None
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
        "--dtype": dtype != "auto" and engine == "llama.cpp",
    }
    if unused := [flag for flag in given if given[flag]]:
        raise OptionError(f"{unused[0]} is not for --engine {engine}; use that engine's own flags")


def _access(
    engine: str, host: str, api_key: str | None, no_api_key: bool, allowed_hosts: Sequence[str]
) -> Access:
    """Return the rules of access, with the key from the environment if none is given."""
    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE)
    if api_key is None and engine == "vllm":
        api_key = os.environ.get("VLLM_API_KEY") or None
    keys = [] if api_key is None else [api_key]
    return Access.for_address(host, keys, no_api_key, allowed_hosts)


def _checked(
    model: str | Path, device: str, dtype: str, quantization: str | None, cache_tokens: int | None
) -> tuple[MergedRepository, dict[str, Any]]:
    """Check transformers' options. Return the merge, and the arguments to load it with."""
    place = usable_device(device)
    if cache_tokens not in (None, 0) and not (
        isinstance(cache_tokens, int) and cache_tokens >= MIN_CACHE_TOKENS
    ):
        raise OptionError(
            f"kv_cache_tokens is 0, or a whole number from {MIN_CACHE_TOKENS} up; "
            f"got {cache_tokens!r}"
        )
    if is_export(model):
        raise OptionError(f"{model} is an export for another engine; name that with --engine")
    repository = MergedRepository(model)
    config, options = repository.config(), {"device_map": device, "dtype": dtype}
    if quantization is not None:
        options["quantization_config"] = _quantization(config, quantization, place, dtype)
    return repository, options


def _quantization(config: MediatorConfig, method: str, device: torch.device, dtype: str) -> Any:
    if getattr(config, "quantization_config", None):
        raise OptionError("this merge was saved quantised, so serve it without `quantization`")
    saved = config.dtype or torch.float32
    return quantization_config(method, device, saved if dtype == "auto" else getattr(torch, dtype))


def _check_address(host: str, port: int) -> None:
    """Refuse an address that is taken. uvicorn would find out only after the model has loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise OptionError(f"cannot listen on {host}, port {port}: {error}") from error


def _load(repository: MergedRepository, options: dict[str, Any]) -> MediatorForCausalLM:
    repository.source.fetch_weights()
    try:
        return MediatorForCausalLM.from_pretrained(repository.source.folder, **options)
    except (ImportError, RuntimeError) as error:
        raise RepositoryError(f"cannot serve {repository.name}: {error}") from error


@contextmanager
def _transformers_application(
    repository: MergedRepository,
    name: str,
    options: dict[str, Any],
    cache_tokens: int | None,
    access: Access,
) -> Iterator["Application"]:
    """Load the merge with these `options`, and yield the application that serves it."""
    # These import the `serve` extra, whose absence must get a plain error first.
    from .api.app import Application
    from .engines.transformers.engine import TransformersEngine
    from .preparation import Preparer
    from .version import Version

    tokenizer, model = repository.tokenizer(), _load(repository, options)
    with closing(TransformersEngine(model, tokenizer, cache_tokens)) as engine:
        print(engine.summary, file=sys.stderr, flush=True)
        yield Application(
            Version(repository.source.folder, Preparer(name, model, tokenizer), engine), access
        )


def _listen(
    app: "Application",
    host: str,
    port: int,
    drain_seconds: float,
    until: Callable[[], object] | None = None,
) -> None:
    """Answer requests until a signal arrives, or `until` returns."""
    from .api.listening import DrainingServer

    server = DrainingServer(app, drain_seconds, host=host, port=port)

    def watch() -> None:
        if until is not None:
            until()
            server.should_exit = True

    threading.Thread(target=watch, daemon=True).start()
    with suppress(KeyboardInterrupt):
        server.run()
