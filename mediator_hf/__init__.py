"""Merge fine-tunes of one base model into one repository that routes each prompt."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from mediator_hf.runtime.errors import (
    CheckpointError,
    DataError,
    MediatorError,
    OptionError,
    OutputError,
    RepositoryError,
    RouteError,
)

if TYPE_CHECKING:
    from mediator_hf.evaluation.comparison import compare
    from mediator_hf.evaluation.evaluator import evaluate
    from mediator_hf.growing.adding import add
    from mediator_hf.growing.removing import remove
    from mediator_hf.merging.estimate import dry_run
    from mediator_hf.merging.pipeline import merge
    from mediator_hf.merging.report import Report
    from mediator_hf.publishing.exporting import export
    from mediator_hf.publishing.inspection import inspect
    from mediator_hf.publishing.refreshing import refresh
    from mediator_hf.publishing.serving import serve
    from mediator_hf.runtime.configuration_mediator import MediatorConfig
    from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
    from mediator_hf.runtime.routes import Route

__all__ = [
    "CheckpointError",
    "DataError",
    "MediatorConfig",
    "MediatorError",
    "MediatorForCausalLM",
    "OptionError",
    "OutputError",
    "Report",
    "RepositoryError",
    "Route",
    "RouteError",
    "add",
    "compare",
    "dry_run",
    "evaluate",
    "export",
    "inspect",
    "merge",
    "refresh",
    "remove",
    "serve",
]

_HOMES = {
    "MediatorConfig": "registration",
    "MediatorForCausalLM": "registration",
    "Report": "merging.report",
    "Route": "runtime.routes",
    "add": "growing.adding",
    "compare": "evaluation.comparison",
    "dry_run": "merging.estimate",
    "evaluate": "evaluation.evaluator",
    "export": "publishing.exporting",
    "inspect": "publishing.inspection",
    "merge": "merging.pipeline",
    "refresh": "publishing.refreshing",
    "remove": "growing.removing",
    "serve": "publishing.serving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


# Registering imports torch, which takes seconds that `mediator --help` must not wait for. The
# commands that load a merged model register for themselves.
if "_mediator_launcher" not in sys.modules:
    importlib.import_module(f"{__name__}.registration")
