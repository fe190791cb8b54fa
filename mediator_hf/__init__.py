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
    from mediator_hf.evaluation.route_scores import score_routes
    from mediator_hf.exporting.export import export
    from mediator_hf.merging.dry_run import dry_run
    from mediator_hf.merging.editing.add import add
    from mediator_hf.merging.editing.refit import refit
    from mediator_hf.merging.editing.remove import remove
    from mediator_hf.merging.merge import merge
    from mediator_hf.repository.publish.refreshing import refresh
    from mediator_hf.repository.report.inspection import inspect
    from mediator_hf.repository.report.report import Report
    from mediator_hf.runtime.configuration_mediator import MediatorConfig
    from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
    from mediator_hf.runtime.routes import Route
    from mediator_hf.serving.server import serve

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
    "refit",
    "refresh",
    "remove",
    "score_routes",
    "serve",
]

_HOMES = {
    "MediatorConfig": "registration",
    "MediatorForCausalLM": "registration",
    "Report": "repository.report.report",
    "Route": "runtime.routes",
    "add": "merging.editing.add",
    "compare": "evaluation.comparison",
    "dry_run": "merging.dry_run",
    "evaluate": "evaluation.evaluator",
    "export": "exporting.export",
    "inspect": "repository.report.inspection",
    "merge": "merging.merge",
    "refit": "merging.editing.refit",
    "refresh": "repository.publish.refreshing",
    "remove": "merging.editing.remove",
    "score_routes": "evaluation.route_scores",
    "serve": "serving.server",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


# Registering imports torch, which takes seconds that `mediator --help` must not wait for. The
# commands that load a merged model register for themselves.
if "_mediator_launcher" not in sys.modules:
    importlib.import_module(f"{__name__}.registration")
