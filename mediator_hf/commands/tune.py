"""Find the best mix of experts for each topic, and keep it if it clearly wins."""

import argparse

from mediator_hf.merging.tuning.options import TuneOptions, load_tune_options
from mediator_hf.prompts.source import PromptLayout
from mediator_hf.runtime.errors import OptionError

from ._flags import SWITCHES, add_option_flag, add_output_flags, named_values

FLAGS = [key for key in TuneOptions.model_fields if key != "tasks"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument(
        "--task",
        action="append",
        required=True,
        metavar="NAME=SOURCE",
        help="rows with responses that no expert was trained on, for an expert's topic, for base "
        "(the fallback) or for a new topic; repeat it",
    )
    add_output_flags(parser, required=False)
    parser.add_argument(
        "--dry-run", action="store_true", help="check the tasks and estimate memory, disk and time"
    )
    search, layout = map(parser.add_argument_group, ("search", "rows"))
    for key in FLAGS:
        field = TuneOptions.model_fields[key]
        text = str(field.description)
        if key == "split":
            text = "the split of a Hub data set (default validation)"
        elif field.default not in (None, []) and key not in SWITCHES:
            text += f" (default {field.default})"
        add_option_flag(layout if key in PromptLayout.model_fields else search, key, text)


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    if not arguments.out and not arguments.dry_run:
        raise OptionError("--out is required: the folder to write the tuned model to")
    options = {key: getattr(arguments, key) for key in FLAGS}
    options["tasks"] = named_values("--task", arguments.task)
    # Importing the work takes seconds, and a typing error should not wait for that.
    load_tune_options(**options)
    verb = mediator_hf.tune_dry_run if arguments.dry_run else mediator_hf.tune
    print(verb(arguments.model, out=arguments.out, overwrite=arguments.overwrite, **options))
