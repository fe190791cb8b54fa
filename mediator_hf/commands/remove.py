"""Remove an expert from a routed model, and leave its other experts as they are."""

import argparse

from mediator_hf.runtime.errors import OptionError

from ._flags import add_output_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument(
        "--expert",
        required=True,
        action="append",
        metavar="NAME",
        help="the expert to remove, or topic:NAME for a tuned mix",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the tokenizer's own code"
    )
    add_output_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    name, *more = arguments.expert
    if more:
        raise OptionError("remove one --expert at a time")
    report = mediator_hf.remove(
        arguments.model,
        expert=name,
        out=arguments.out,
        overwrite=arguments.overwrite,
        trust_remote_code=arguments.trust_remote_code,
    )
    print(report)
