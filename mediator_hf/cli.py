"""Run the `mediator` command, in which each file of `commands` is one verb."""

import argparse
import gc
import importlib
import importlib.metadata
import io
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from mediator_hf import commands, heap
from mediator_hf.notes import printable
from mediator_hf.runtime.errors import MediatorError

OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Print one line in place of the whole usage."""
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
    """Return the arguments. Unknown flags are refused, unless the verb passes them on."""
    parser = build_parser()
    parser.set_defaults(takes_other_flags=lambda _: False)
    arguments, others = parser.parse_known_args(argv)
    if others and not arguments.takes_other_flags(arguments):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.other_flags = [flag for flag in others if flag != "--"]
    return arguments


class Terminated(KeyboardInterrupt):
    """A signal to stop. It is a KeyboardInterrupt, so that it gets the same cleaning up."""


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Raise `Terminated` on SIGTERM and SIGHUP, which would leave a half-written folder behind."""
    process, received = os.getpid(), list[int]()

    def unwind(number: int, _: object) -> None:
        if os.getpid() != process:
            # A forked worker has nothing to clean up.
            os._exit(128 + number)
        # A scheduler may send it again while the cleaning goes on.
        if not isinstance(sys.exception(), Terminated):
            received.append(number)
            raise Terminated(number)

    is_main = threading.current_thread() is threading.main_thread()
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in known if is_main and signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, unwind)
    try:
        yield
    except Exception as error:
        # Native code and imports may turn it into another error.
        if received:
            raise Terminated(received[0]) from error
        raise
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _print_ending(text: str, cause: BaseException) -> None:
    notes = map(printable, getattr(cause, "__notes__", ()))
    print(f"mediator: {text}", *notes, sep="\n", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Expected errors are printed, not raised."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that lacks a character must not lose the report of a finished merge.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parse(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with unwinding_on_signals():
            return arguments.run(arguments) or 0
    except MediatorError as error:
        _print_ending(f"error: {printable(str(error))}", error)
        return 1
    except KeyboardInterrupt as stop:
        terminated = isinstance(stop, Terminated)
        _print_ending("terminated" if terminated else "interrupted", stop)
        return 128 + stop.args[0] if terminated else 130
    except BrokenPipeError:
        # The reader, such as `head`, has gone; Python's last flush would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def script(argv: Sequence[str] | None = None) -> int:
    """Run `main` as the owner of the process, which may tune its allocator and its collector."""
    heap.allow_tuning()
    # Searching torch's objects for cycles as often as Python does would take seconds.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    status = main(argv)
    # Python searches them all once more as it exits.
    gc.freeze()
    return status
