"""Merge by several recipes, and print one table of size, speed and scores."""

import argparse

from ._flags import named_values
from .evaluate import add_scoring_flags, listed, scoring_options
from .merge import add_option_flags, given_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work", required=True, metavar="DIR", help="keeps models and scores; a rerun resumes"
    )
    parser.add_argument(
        "--recipes",
        help="differences are taken from the first (default auto,paper,average,ties)",
    )
    parser.add_argument(
        "--other",
        action="append",
        default=[],
        metavar="NAME=MODEL",
        help="one more model to score, such as another tool's merge; repeat it",
    )
    parser.add_argument("--by-task", action="store_true", help="show each task, not the means")
    add_scoring_flags(parser)
    add_option_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options = given_options(arguments) | scoring_options(arguments)
    options["others"] = named_values("--other", arguments.other)
    if arguments.recipes is not None:
        options["recipes"] = listed(arguments.recipes)

    from mediator_hf.evaluation.comparison import compare

    comparison = compare(arguments.recipe_file, work=arguments.work, **options)
    print(comparison.text(arguments.by_task))
