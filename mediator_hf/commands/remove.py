"""Remove an expert from a routed model, and leave its other experts as they are."""

import argparse

from mediator_hf.runtime.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument(
        "--expert", required=True, action="append", metavar="NAME", help="the expert to remove"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing folder")


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    name, *more = arguments.expert
    if more:
        raise OptionError("remove one --expert at a time")
    report = mediator_hf.remove(
        arguments.model, expert=name, out=arguments.out, overwrite=arguments.overwrite
    )
    print(report)
