"""Show the routes and answers that differ between two versions of a merged model.

The exit status is 3 if a limit of --fail-on is exceeded, 1 or 2 for an error, and otherwise 0.
"""

import argparse
import sys
from typing import Any

from mediator_hf.evaluation.diffing.options import DiffOptions
from mediator_hf.runtime.errors import OptionError

# This differs from the status of an error, so that a pipeline can tell the two apart.
LIMIT_EXCEEDED = 3
VALUES = {
    "limit": "compare a seeded sample of this many rows",
    "max_new_tokens": "compare so many tokens of each answer",
    "batch_size": "answers generated at once",
    "device": "such as cpu or cuda:0",
    "dtype": "such as float32 or bfloat16",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="a merged model: a folder or OWNER/NAME[@REV]")
    parser.add_argument("new", metavar="NEW", help="the version to compare with it")
    parser.add_argument(
        "--file",
        required=True,
        help="prompts, conversations or a route log; a row may have the right `expert`",
    )
    parser.add_argument("--chat", action="store_true", help="wrap prompts with the chat template")
    parser.add_argument("--routes-only", action="store_true", help="write no answers")
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="CHANGE[=LIMIT]",
        help="exit with 3 if any row is broken, moved or reweighted or has another answer, or if "
        "more do than a limit, as in moved=5%% or broken=2; repeat it",
    )
    parser.add_argument("--json", action="store_true", help="print every change as JSON")
    for key, text in VALUES.items():
        default = DiffOptions.model_fields[key].default
        kind: dict[str, Any] = {} if isinstance(default, str) else {"type": int, "metavar": "N"}
        text += f" (default {default})" if default else ""
        parser.add_argument("--" + key.replace("_", "-"), help=text, **kind)


def _limits(flags: list[str]) -> dict[str, str]:
    limits: dict[str, str] = {}
    for flag in flags:
        kind, has_limit, limit = flag.partition("=")
        if kind in limits:
            raise OptionError(f"--fail-on {kind} is given twice")
        limits[kind] = limit if has_limit else "0"
    return limits


def run(arguments: argparse.Namespace) -> int:
    import mediator_hf

    result = mediator_hf.diff(
        arguments.old,
        arguments.new,
        arguments.file,
        fail_on=_limits(arguments.fail_on),
        **{key: getattr(arguments, key) for key in ("chat", "routes_only", *VALUES)},
    )
    print(result.to_json() if arguments.json else result, flush=True)
    for failure in result.failures:
        print(f"mediator: failed on {failure}", file=sys.stderr)
    return LIMIT_EXCEEDED if result.failures else 0
