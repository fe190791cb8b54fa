"""Run a model's program in a subprocess with limits. This is not a sandbox."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from mediator_hf.runtime.errors import OptionError

WARNING = (
    "pass@1 runs code that the model wrote. Its time and memory are limited, but it can reach "
    "your files and the network: use a container or a throwaway machine."
)
SECONDS = 10
MEMORY_BYTES = 1 << 30
FILE_BYTES = 1 << 24

# The mark tells a program that got through its tests from one that exited early with status 0.
RUNNER = f"""
import contextlib, os, resource, runpy
mark = os.path.abspath("passed")
for kind, limit in dict(AS={MEMORY_BYTES}, FSIZE={FILE_BYTES}, CPU={SECONDS}, CORE=0).items():
    with contextlib.suppress(ValueError):  # macOS refuses a limit on memory.
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
runpy.run_path("program.py")
os.mkdir(mark)
"""


def check_can_run() -> None:
    if os.name != "posix":
        raise OptionError("--run-code needs Linux or macOS, where a process can be given limits")


def passes(program: str, seconds: float = SECONDS) -> bool:
    """Return whether the program runs to its end, in an empty folder and environment."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "program.py").write_text(program, encoding="utf-8", errors="replace")
        process = subprocess.Popen(
            [sys.executable, "-I", "-c", RUNNER],
            cwd=folder,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
        finally:
            # The whole group is ended, so that nothing it started lives on.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return Path(folder, "passed").exists()
