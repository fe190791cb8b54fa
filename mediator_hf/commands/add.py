"""Add a fine-tune to an auto model, and leave its other experts as they are."""

import argparse

from mediator_hf.options import ADD_OPTIONS, MergeOptions
from mediator_hf.runtime.errors import OptionError

from ._flags import (
    add_describe_flag,
    add_option_flag,
    add_output_flags,
    add_publishing_flags,
    named_values,
    publishing_options,
)

HELP = {
    "adapter_base": "what the adapter was trained on: base, an expert that came from the Hub, or "
    "that model's folder or Hub id"
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a model merged with the auto recipe")
    parser.add_argument(
        "--expert",
        required=True,
        action="append",
        metavar="NAME=MODEL",
        help="a fine-tune or adapter: a folder or a Hub id with optional @revision",
    )
    parser.add_argument(
        "--prompts",
        action="append",
        metavar="NAME=SOURCE",
        help="its typical prompts: a file or a Hub data set",
    )
    add_describe_flag(parser)
    parser.add_argument(
        "--replace",
        action="store_true",
        help="give an existing expert these weights, and leave the router as it is",
    )
    parser.add_argument("--base", metavar="MODEL", help="the base model; an adapter needs it")
    parser.add_argument(
        "--budget",
        help="the share of one model's size that it may take; by default the others' average",
    )
    add_output_flags(parser)
    add_publishing_flags(parser)
    shared = parser.add_argument_group("as for merge")
    for key in ADD_OPTIONS:
        add_option_flag(shared, key, HELP.get(key, MergeOptions.model_fields[key].description))


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    (name, source), *more = named_values("--expert", arguments.expert).items()
    if more:
        raise OptionError("add one --expert at a time")
    prompts = named_values("--prompts", arguments.prompts or [])
    describe = named_values("--describe", arguments.describe or [])
    for flag, values in (("--prompts", prompts), ("--describe", describe)):
        if strangers := [other for other in values if other != name]:
            raise OptionError(f"{flag} names {strangers[0]}, but the new expert is {name}")
    options = {key: getattr(arguments, key) for key in ADD_OPTIONS}
    options["adapter_base"] = named_values("--adapter-base", arguments.adapter_base or [])
    report = mediator_hf.add(
        arguments.model,
        expert=name,
        source=source,
        prompts=prompts.get(name),
        describe=describe.get(name),
        replace=arguments.replace,
        base=arguments.base,
        budget=arguments.budget,
        out=arguments.out,
        overwrite=arguments.overwrite,
        **publishing_options(arguments),
        **options,
    )
    print(report)
