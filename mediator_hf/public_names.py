"""Import each of the package's public names when it is first used."""

import importlib
from typing import Any

# This maps each public name to the module that defines it.
HOMES = {
    "CheckpointError": "runtime.errors",
    "DataError": "runtime.errors",
    "ExpertError": "runtime.errors",
    "MediatorError": "runtime.errors",
    "OptionError": "runtime.errors",
    "OutputError": "runtime.errors",
    "RepositoryError": "runtime.errors",
    "RouteError": "runtime.errors",
    "MediatorConfig": "registration",
    "MediatorForCausalLM": "registration",
    "Report": "repository.report.report",
    "Route": "runtime.routes",
    "add": "merging.editing.add",
    "compare": "evaluation.comparison",
    "diff": "evaluation.diffing.diff",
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
    "tune": "merging.tuning.tune",
    "tune_dry_run": "merging.tuning.tune",
}


def import_public_name(name: str) -> Any:
    """Return `mediator_hf.NAME`. This is the package's `__getattr__`."""
    if name not in HOMES:
        raise AttributeError(f"module {__package__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__package__}.{HOMES[name]}"), name)
