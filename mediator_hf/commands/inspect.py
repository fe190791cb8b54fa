"""Show a merged model's experts, sizes, fidelity, plan and router, without reading its weights."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR_OR_REPO", help="a merged model")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(arguments: argparse.Namespace) -> None:
    import mediator_hf

    found = mediator_hf.inspect(arguments.model)
    print(found.to_json() if arguments.json else found)
