"""Score any causal language model on task files."""

import argparse
import re
from pathlib import Path
from typing import Any

from mediator_hf.evaluation.settings import METRICS, Settings, load_settings
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.runtime.errors import OutputError
from mediator_hf.validation import user_path

from ._flags import add_option_flag, named_values

NUMBERS = {
    "limit": "score a seeded sample of this many rows of each task",
    "response_tokens": "score only this many tokens of each response",
    "max_new_tokens": "the longest answer to generate",
    "batch_size": "answers generated at once",
}


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("scoring")
    group.add_argument(
        "--task",
        dest="tasks",
        action="append",
        required=True,
        metavar="NAME=SOURCE",
        help="rows to score: a file or a Hub data set; repeat it",
    )
    group.add_argument(
        "--metrics", help=f"some of {','.join(METRICS)}; by default all that the rows allow"
    )
    for key, text in NUMBERS.items():
        default = Settings.model_fields[key].default
        text += f" (default {default})" if default else ""
        group.add_argument("--" + key.replace("_", "-"), type=int, metavar="N", help=text)
    group.add_argument(
        "--run-code", action="store_true", help="run the code that a model writes, for pass@1"
    )


def listed(text: str | None) -> list[str] | None:
    """Split a flag's value at commas and spaces."""
    return None if text is None else re.findall(r"[^\s,]+", text)


def scoring_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_scoring_flags` as keyword arguments of `evaluate`."""
    return {key: getattr(arguments, key) for key in (*NUMBERS, "run_code")} | {
        "tasks": named_values("--task", arguments.tasks),
        "metrics": listed(arguments.metrics),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or adapter: a folder or a Hub id")
    add_scoring_flags(parser)
    parser.add_argument(
        "--expert",
        action="append",
        default=[],
        metavar="TASK=MODEL",
        help="the fine-tune to measure fidelity to on that task; repeat it",
    )
    add_option_flag(parser, "adapter_base", "what an adapter was trained on, as for merge")
    parser.add_argument("--base", help="the experts' base; by default their metadata names it")
    parser.add_argument("--cache", metavar="DIR", help="keep the experts' predictions for reuse")
    parser.add_argument(
        "--route",
        action="append",
        default=[],
        metavar="[TASK=]EXPERT",
        help="force a Mediator model to one expert, on all tasks or on one",
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the scores here")
    parser.add_argument("--seed", type=int, help="seeds the sample (default 0)")
    parser.add_argument("--device", help="such as cuda (default cpu)")
    parser.add_argument("--dtype", help="to run in (default float32)")
    parser.add_argument("--trust-remote-code", action="store_true", help="run a model's own code")
    layout = parser.add_argument_group("rows")
    for key, field in PromptLayout.model_fields.items():
        text = "the split of a Hub data set (default test)" if key == "split" else field.description
        add_option_flag(layout, key, text)


def run(arguments: argparse.Namespace) -> None:
    options = scoring_options(arguments)
    layout = {key: getattr(arguments, key) for key in PromptLayout.model_fields}
    sources = options["tasks"].items()
    options["tasks"] = {name: {"source": source, **layout} for name, source in sources}
    options["experts"] = named_values("--expert", arguments.expert)
    options["adapter_base"] = named_values("--adapter-base", arguments.adapter_base or [])
    for key in ("base", "cache", "seed", "device", "dtype", "trust_remote_code"):
        options[key] = getattr(arguments, key)
    routes = arguments.route
    for_all = len(routes) == 1 and "=" not in routes[0]
    options["route"] = routes[0] if for_all else named_values("--route", routes)
    settings = load_settings(**options)
    path = arguments.json and user_path(arguments.json)
    inputs = [Path(source.source).resolve() for source in settings.tasks.values() if source.source]
    if path and (path.is_dir() or not path.parent.is_dir() or path.resolve() in inputs):
        raise OutputError(f"--json {path} must be a file in an existing folder, and not a task")

    from mediator_hf.evaluation.evaluator import evaluate
    from mediator_hf.evaluation.result_cache import write_json

    evaluation = evaluate(arguments.model, **options)
    print(evaluation)
    if path:
        write_json(path, evaluation)
