"""serve(): runs transformers' own OpenAI-compatible server on a merged model."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.utils.import_utils import is_serve_available

from mediator_hf.devices import usable_device
from mediator_hf.registration import MediatorForCausalLM
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.loading import GENERATION_CONFIG
from mediator_hf.validation import user_path

from .expert_requests import ExpertRequests, ServedModels

DTYPES = ("auto", "float32", "bfloat16", "float16")
# What the server allows a request that sets no limit, unless the model allows more.
NEW_TOKENS = 1024


def _introduce_model(passed_on: str = "") -> str:
    """The server reads the config with AutoConfig, which importing `registration` prepares, and
    then looks the model's class up by name on the transformers module."""
    from transformers.cli.serving import model_manager

    setattr(model_manager.transformers, MediatorForCausalLM.__name__, MediatorForCausalLM)
    return passed_on


class _Introducing(str):
    """Newer servers load the model in a spawned process, and offer no hook there. They pickle
    their settings for it, so one setting introduces the model as it is unpickled."""

    def __reduce__(self) -> tuple[Callable[[str], str], tuple[str]]:
        return _introduce_model, (str(self),)


@contextmanager
def _in_front_of_server(models: ServedModels) -> Iterator[None]:
    """The server builds its app and runs it in one call, with no hook between the two."""
    from transformers.cli.serving import server

    stock = server.build_server

    def build_server(*args: Any, **kwargs: Any) -> Any:
        app = stock(*args, **kwargs)
        app.add_middleware(ExpertRequests, models=models)
        return app

    server.build_server = build_server
    try:
        yield
    finally:
        server.build_server = stock


def _check_address(host: str, port: int) -> None:
    """The server itself finds out only after it has loaded the model."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise OptionError(f"cannot listen on {host}, port {port}: {error}") from error


def serve(
    model: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str = "auto",
    dtype: str = "auto",
) -> None:
    """Serve until interrupted. A request names the model as it is given here, or an expert."""
    if not is_serve_available():
        raise OptionError("serving needs the `serve` extra: in the clone, pip install '.[serve]'")
    if dtype not in DTYPES:
        raise OptionError(f"dtype is one of {', '.join(DTYPES)}; got {dtype!r}")
    if device != "auto":
        usable_device(device)
    repository = MergedRepository(model)
    config, defaults = repository.config(), repository.json(GENERATION_CONFIG)
    _check_address(host, port)

    from transformers.cli.serve import Serve

    _introduce_model()
    name = str(user_path(model)) if str(model).startswith("~") else str(model)
    longest = max(NEW_TOKENS, defaults.get("max_new_tokens") or 0)
    models = ServedModels(name, list(config.expert_names), config.router is not None, longest)
    try:
        with _in_front_of_server(models):
            Serve(name, host=host, port=port, device=_Introducing(device), dtype=dtype)
    except RuntimeError as error:
        raise RepositoryError(f"cannot serve {model}: {error}") from error
