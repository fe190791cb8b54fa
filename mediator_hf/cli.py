"""The `mediator` command. Each file in `commands` is one verb."""

import argparse
import importlib
import importlib.metadata
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from mediator_hf import commands
from mediator_hf.runtime.errors import MediatorError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line instead of the whole usage."""
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="mediator",
        description="Merge fine-tunes of one LLM into one model that routes each prompt.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("mediator-hf")
    )
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{commands.__name__}.{found.name}")
            description = module.__doc__ or ""
            verb = verbs.add_parser(
                found.name.replace("_", "-"),
                help=description.partition("\n")[0],
                description=description,
                allow_abbrev=False,
            )
            module.add_arguments(verb)
            verb.set_defaults(run=module.run)
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    parser.set_defaults(takes_other_flags=lambda _: False)
    arguments, others = parser.parse_known_args(argv)
    if others and not arguments.takes_other_flags(arguments):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.other_flags = [flag for flag in others if flag != "--"]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that lacks a character must not lose the report of a finished merge.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return arguments.run(arguments) or 0
    except MediatorError as error:
        print(f"mediator: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mediator: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has gone; Python's last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
