"""Fit a merged model's router again, and leave its weights as they are."""

import argparse

from mediator_hf.options import REFIT_OPTIONS, MergeOptions

from ._flags import add_describe_flag, add_option_flag, add_output_flags, named_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument(
        "--corrections",
        metavar="FILE",
        help="prompts or conversations to learn as well, each with the right `expert`",
    )
    parser.add_argument(
        "--prompts",
        action="append",
        metavar="NAME=SOURCE",
        help="all of an expert's typical prompts, or as base=SOURCE those of no expert; repeat it",
    )
    parser.add_argument(
        "--replace",
        action="store_true",
        help="let the router forget prompts and corrections that are not given again",
    )
    add_describe_flag(parser)
    add_output_flags(parser)
    shared = parser.add_argument_group("as for merge")
    for key in REFIT_OPTIONS:
        add_option_flag(shared, key, MergeOptions.model_fields[key].description)


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    report = mediator_hf.refit(
        arguments.model,
        prompts=named_values("--prompts", arguments.prompts or []),
        describe=named_values("--describe", arguments.describe or []),
        corrections=arguments.corrections,
        out=arguments.out,
        overwrite=arguments.overwrite,
        replace=arguments.replace,
        **{key: getattr(arguments, key) for key in REFIT_OPTIONS},
    )
    print(report)
