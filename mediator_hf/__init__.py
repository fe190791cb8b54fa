"""Merge fine-tunes of one base model into one repository that routes each prompt.

Importing the package lets the Auto classes of transformers load such a repository with the
installed code.
"""

from typing import TYPE_CHECKING

from mediator_hf import registration  # noqa: F401
from mediator_hf.public_names import import_public_name

if TYPE_CHECKING:
    from mediator_hf.evaluation.comparison import compare
    from mediator_hf.evaluation.diffing.diff import diff
    from mediator_hf.evaluation.evaluator import evaluate
    from mediator_hf.evaluation.route_scores import score_routes
    from mediator_hf.exporting.export import export
    from mediator_hf.merging.dry_run import dry_run
    from mediator_hf.merging.editing.add import add
    from mediator_hf.merging.editing.refit import refit
    from mediator_hf.merging.editing.remove import remove
    from mediator_hf.merging.merge import merge
    from mediator_hf.merging.tuning.tune import tune, tune_dry_run
    from mediator_hf.registration import MediatorConfig, MediatorForCausalLM
    from mediator_hf.repository.publish.refreshing import refresh
    from mediator_hf.repository.report.inspection import inspect
    from mediator_hf.repository.report.report import Report
    from mediator_hf.runtime.errors import (
        CheckpointError,
        DataError,
        ExpertError,
        MediatorError,
        OptionError,
        OutputError,
        RepositoryError,
        RouteError,
    )
    from mediator_hf.runtime.routes import Route
    from mediator_hf.serving.server import serve

__all__ = [
    "CheckpointError",
    "DataError",
    "ExpertError",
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
    "diff",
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
    "tune",
    "tune_dry_run",
]

__getattr__ = import_public_name
