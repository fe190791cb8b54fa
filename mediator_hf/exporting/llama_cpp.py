"""Find and run llama.cpp's programs and converters."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from mediator_hf.runtime.errors import OptionError, OutputError

CHECKOUT_VARIABLE = "LLAMA_CPP"
HOME = "https://github.com/ggml-org/llama.cpp"


def find(name: str) -> Path:
    """Return the path of a program or script in $LLAMA_CPP, in its build, or on the PATH."""
    places = os.get_exec_path()
    if checkout := os.environ.get(CHECKOUT_VARIABLE):
        root = Path(checkout).expanduser()
        places = [str(root), str(root / "build" / "bin"), *places]
    is_script = name.endswith(".py")
    if found := shutil.which(name, os.R_OK if is_script else os.X_OK, os.pathsep.join(places)):
        return Path(found).absolute()
    if is_script:
        raise OptionError(
            f"GGUF files are written by llama.cpp's {name}, which was not found. Clone {HOME}, "
            f"and set {CHECKOUT_VARIABLE} to that folder."
        )
    raise OptionError(f"{name} is not on the PATH. Install llama.cpp, from {HOME}.")


def output_of(name: str, *arguments: object, check: bool = True, runner: str | None = None) -> str:
    """Run a program or script, and return what it printed. With `check`, raise if it fails.

    A `runner` is Python code that runs the script, and gets its path before the arguments.
    """
    command = [find(name), *arguments]
    if runner:
        command = [sys.executable, "-c", runner, *command]
    elif name.endswith(".py"):
        command = [sys.executable, *command]
    try:
        done = subprocess.run(
            [*map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise OptionError(f"cannot run {name}: {error}") from error
    if check and done.returncode:
        last = done.stdout.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise OutputError(f"llama.cpp's {name} failed: {last}")
    return done.stdout


def listed(paths: Iterable[Path]) -> str:
    """Join paths into one argument, which llama.cpp reads as a row of CSV."""
    return ",".join('"' + str(path).replace('"', '""') + '"' for path in paths)


def quantization_types() -> list[str]:
    """Return the names of the types that llama-quantize lists, such as Q4_K_M."""
    usage = output_of("llama-quantize", "--help", check=False)
    return re.findall(r"^\s*\d+\s+or\s+(\w+)\s*:", usage, re.MULTILINE)
