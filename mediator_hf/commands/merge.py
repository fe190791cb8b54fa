"""Merge fine-tunes of one base model into one repository."""

import argparse
from typing import Any, get_args

from mediator_hf.options import MergeOptions, load_options
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.runtime.errors import OptionError

from ._flags import (
    SWITCHES,
    add_describe_flag,
    add_option_flag,
    add_output_flags,
    add_publishing_flags,
    named_values,
    publishing_options,
)


def _help(key: str) -> str:
    """Return an option's help, with its choices, its default and the recipes that read it."""
    field = MergeOptions.model_fields[key]
    text = str(field.description)
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [value for kind in kinds for value in get_args(kind) if isinstance(value, str)]
    choices = list(RECIPES) if key == "recipe" else choices
    text += f": {', '.join(choices)}" if choices else ""
    if field.default is not None and not field.default_factory and key not in SWITCHES:
        text += f" (default {field.default})"
    return text + (f" [{', '.join(READ_BY[key])}]" if key in READ_BY else "")


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    """Add the recipe file, and one flag for each field of MergeOptions."""
    parser.add_argument("recipe_file", nargs="?", metavar="RECIPE.yaml", help="flags override it")
    method = parser.add_argument_group("models and method (brackets: the recipes that take it)")
    prompts = parser.add_argument_group("prompts")
    method.add_argument(
        "--expert",
        dest="experts",
        action="append",
        metavar="NAME=MODEL",
        help="a fine-tune or adapter: a folder or a Hub id with optional @revision; repeat it",
    )
    prompts.add_argument(
        "--prompts",
        action="append",
        metavar="NAME=SOURCE",
        help="an expert's typical prompts, or as base=SOURCE those of no expert: a file or a Hub "
        "data set; repeat it",
    )
    add_describe_flag(prompts)
    prompts.add_argument(
        "--tune",
        action="append",
        metavar="NAME=SOURCE",
        help="then tune this topic on these rows, as `mediator tune` does; repeat it",
    )
    for key in MergeOptions.model_fields:
        if key not in ("experts", "prompts", "describe", "tune"):
            group = prompts if key in (*PromptLayout.model_fields, "prompts_from") else method
            add_option_flag(group, key, _help(key))


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the typed flags of `add_option_flags` as keyword arguments of `merge`."""
    given = {key: getattr(arguments, key) for key in MergeOptions.model_fields}
    given = {key: value for key, value in given.items() if value is not None}
    for key, flag in (
        ("experts", "--expert"),
        ("prompts", "--prompts"),
        ("describe", "--describe"),
        ("tune", "--tune"),
        ("adapter_base", "--adapter-base"),
    ):
        if key in given:
            given[key] = named_values(flag, given[key])
    return given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_option_flags(parser)
    parser.add_argument(
        "--run-code", action="store_true", help="let --tune run the code that the model writes"
    )
    output = parser.add_argument_group("output")
    add_output_flags(output, required=False)
    add_publishing_flags(output)
    output.add_argument(
        "--dry-run",
        action="store_true",
        help="check the inputs and estimate size, memory, disk and time",
    )


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    options, publishing = given_options(arguments), publishing_options(arguments)
    if not arguments.out and not arguments.dry_run:
        raise OptionError("--out is required: the folder to write the merged model to")
    # Importing the merge takes seconds, and a typing error should not wait for that.
    load_options(arguments.recipe_file, **options)
    options |= {"out": arguments.out, "overwrite": arguments.overwrite}
    options["run_code"] = arguments.run_code
    if arguments.dry_run:
        print(mediator_hf.dry_run(arguments.recipe_file, **options))
        return
    report = mediator_hf.merge(arguments.recipe_file, **publishing, **options)
    if report is not None:
        print(report)
