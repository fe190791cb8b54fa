"""serve(): checks its options, loads a merged model and answers requests until interrupted."""

import importlib.util
import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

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
    if engine not in ENGINES:
        raise OptionError(f"engine: {choice(engine, ENGINES)}")
    if not all(map(importlib.util.find_spec, LIBRARIES + ("aiohttp",) * (engine == "llama.cpp"))):
        raise OptionError("serving needs the `serve` extra: in the clone, pip install '.[serve]'")
    if dtype not in DTYPES:
        raise OptionError(f"dtype is one of {', '.join(DTYPES)}; got {dtype!r}")
    if isinstance(engine_flags, str):
        raise OptionError("engine_flags is a list, with an item for each flag and each value")
    flags = [*map(str, engine_flags)]
    api_key = os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key
    if api_key is None and engine == "vllm":
        api_key = os.environ.get("VLLM_API_KEY") or None
    access = Access.for_address(
        host, [] if api_key is None else [api_key], no_api_key, allowed_hosts
    )
    if not (isinstance(drain_seconds, int | float) and 0 <= drain_seconds < math.inf):
        raise OptionError(f"drain_seconds is a number from 0 up; got {drain_seconds!r}")
    name = str(user_path(model)) if str(model).startswith("~") else str(model)
    if engine == "transformers":
        if flags:
            raise OptionError(f"only --engine vllm and llama.cpp take other flags, as {flags[0]}")
        repository, options = _checked(model, device, dtype, quantization, kv_cache_tokens)
        _check_address(host, port)
        tokenizer = repository.tokenizer()
        loaded = _load(repository, options)
        run(name, loaded, tokenizer, host, port, kv_cache_tokens, access, drain_seconds)
        return
    given = {"--device": device != "auto", "--kv-cache-tokens": kv_cache_tokens is not None}
    given["--dtype"] = dtype != "auto" and engine == "llama.cpp"
    if unused := [flag for flag in given if given[flag]]:
        raise OptionError(f"{unused[0]} is not for --engine {engine}; use that engine's own flags")
    _check_address(host, port)
    with exiting_on_sigterm():
        if engine == "vllm":
            own = [f"--host={host}", f"--port={port}"] + [f"--dtype={dtype}"] * (dtype != "auto")
            own += [f"--quantization={quantization}"] * (quantization is not None)
            serve_on_vllm(model, name, [*own, *flags], access, drain_seconds)
        else:
            from .engines.llama_cpp.launch import SERVER, llama_cpp_application

            with llama_cpp_application(model, name, flags, quantization, access) as (app, process):
                _listen(app, host, port, drain_seconds, until=process.wait)
                if process.poll():
                    raise stopped(SERVER, process)


def _checked(
    model: str | Path, device: str, dtype: str, quantization: str | None, cache_tokens: int | None
) -> tuple[MergedRepository, dict[str, Any]]:
    """The merge, and the arguments that transformers loads it with."""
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
    """uvicorn would find out only after the model has been loaded."""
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


def run(
    name: str,
    model: Any,
    tokenizer: Any,
    host: str,
    port: int,
    kv_cache_tokens: int | None = None,
    access: Access | None = None,
    drain_seconds: float = DRAIN_SECONDS,
) -> None:
    """Serve a loaded merge."""
    from .api.app import Application
    from .engines.transformers.engine import TransformersEngine
    from .preparation import Preparer

    access = access or Access.for_address(host, [], False, ())
    with closing(TransformersEngine(model, tokenizer, kv_cache_tokens)) as engine:
        print(engine.summary, file=sys.stderr, flush=True)
        app = Application(Preparer(name, model, tokenizer), engine, access)
        _listen(app, host, port, drain_seconds)


def _listen(
    app: Any, host: str, port: int, drain_seconds: float, until: Callable[[], object] | None = None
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
