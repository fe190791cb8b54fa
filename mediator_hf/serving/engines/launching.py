"""Start and stop the process of vLLM or llama.cpp, and give it an export to run."""

import ctypes
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mediator_hf.exporting.export import export
from mediator_hf.exporting.manifest import ENGINE_FORMATS, MANIFEST_FILE
from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import user_path

# How long an engine may take to stop, once it has no answers left, before it is killed.
STOP_SECONDS = 30
# How long the error that ends an answer may take to reach its client.
LAST_WORDS_SECONDS = 3
PR_SET_PDEATHSIG = 1


def flag_name(flag: str) -> str:
    """Return a flag's name without its value. Both engines read underscores as hyphens."""
    return flag.partition("=")[0].replace("_", "-")


def refuse_flags(flags: Sequence[str], reasons: Mapping[tuple[str, ...], str]) -> None:
    """Raise OptionError for a flag that `reasons` lists, which it does by all of its spellings."""
    for name in map(flag_name, flags):
        for names, reason in reasons.items():
            if name in names:
                raise OptionError(f"{name} {reason}; leave it out")


def is_export(model: str | Path) -> bool:
    """Return whether `model` is the folder of an export for vLLM or llama.cpp."""
    return (user_path(model) / MANIFEST_FILE).exists()


@contextmanager
def exported(
    model: str | Path, engine: str, quantization: str | None = None, apart: bool = False
) -> Iterator[Path]:
    """Yield `model` if it is an export, or else an export of it that lasts as long as the block.

    With `apart`, another process exports it, so that a running server is not held up.
    """
    if is_export(model):
        yield user_path(model).absolute()
        return
    with tempfile.TemporaryDirectory(prefix="mediator-") as parent:
        out, format = Path(parent) / "export", ENGINE_FORMATS[engine]
        if apart:
            flags = [] if quantization is None else [f"--quantization={quantization}"]
            _run_mediator("export", f"--format={format}", f"--out={out}", *flags, model)
        else:
            report = export(model, out=out, format=format, quantization=quantization)
            advice = f"To start sooner, serve the output of `mediator export --format {format}`."
            print(report, advice, sep="\n", file=sys.stderr, flush=True)
        yield out


def _run_mediator(*arguments: object) -> None:
    """Run one of our commands, and raise OptionError with its last line if it fails."""
    command = [sys.executable, "-m", "mediator_hf", *arguments]
    with running(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        lines = process.communicate()[1].decode(errors="replace").splitlines() or [""]
        if process.returncode:
            raise OptionError(f"`mediator {arguments[0]}` failed: {lines[-1]}")


@contextmanager
def handling(name: str, handler: Any) -> Iterator[None]:
    """Give a signal this handler during the block, if the system and the thread allow it."""
    number = getattr(signal, name, None)
    if number is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, earlier)


def exiting_on_sigterm() -> AbstractContextManager[None]:
    """Turn SIGTERM into SystemExit, so that the engine stops and a temporary export is deleted."""
    return handling("SIGTERM", lambda number, _: sys.exit(128 + number))


def stopped(title: str, process: subprocess.Popen[bytes]) -> OptionError:
    """Return the error that says that an engine's process has ended."""
    return OptionError(f"{title} stopped with status {process.poll()}. Its output has the cause.")


@contextmanager
def running(
    command: Sequence[object], drain_seconds: float = 0, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` during the block. Then ask it to stop, and kill it if it does not in time."""
    if sys.platform == "linux":
        # The engine stops even if this process is killed.
        options["preexec_fn"] = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGTERM)
        # Ctrl-C in a terminal would otherwise stop it under the answers that are draining.
        options["start_new_session"] = True
    try:
        process = subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, **options)
    except OSError as error:
        raise OptionError(f"cannot run {command[0]}: {error}") from error
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(drain_seconds + STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
