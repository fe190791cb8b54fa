"""Start stock vLLM with the plugin, and check that its options will apply every delta."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from mediator_hf.exporting.vllm_manifest import PLUGIN_CHECK, VllmManifest, vllm_options
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.api.access import API_KEY_VARIABLE
from mediator_hf.serving.engines.launching import (
    LAST_WORDS_SECONDS,
    exported,
    flag_name,
    handling,
    refuse_flags,
    running,
    stopped,
)
from mediator_hf.serving.operation import Operation

OLDEST = "0.32"
PLUGIN, PLUGIN_GROUP = "mediator", "vllm.endpoint_plugins"
# The plugin runs in vLLM's process, and gets these options from its environment.
NO_KEY_VARIABLE, HOSTS_VARIABLE = "MEDIATOR_NO_API_KEY", "MEDIATOR_ALLOWED_HOSTS"
KEYS_VARIABLE, LOG_VARIABLE = "MEDIATOR_KEYS", "MEDIATOR_ROUTE_LOG"
REQUESTS_VARIABLE, SOURCE_VARIABLE = "MEDIATOR_MAX_REQUESTS", "MEDIATOR_SOURCE"
REFUSED: dict[tuple[str, ...], str] = {
    ("--no-enable-lora", "--worker-cls"): "would turn the deltas off",
    ("--lora-target-modules", "--no-enable-lora-embedding-modules"): "would have no effect",
    ("--grpc",): "would serve the centre without the router or the deltas",
    ("--shutdown-timeout",): "is set by --drain-seconds",
    ("--model", "--lora-modules"): "names weights that are not the merge's",
}


def check_version() -> str:
    """Refuse a missing or old vLLM. Return its package's name, which some builds change."""
    official = [package.name for package in metadata.distributions(name="vllm")]
    if not (builds := official or metadata.packages_distributions().get("vllm")):
        raise OptionError("vLLM is not installed in this environment. Run `pip install vllm`.")
    if Version(version := metadata.version(builds[0])).release < Version(OLDEST).release:
        raise OptionError(f"vLLM {version} is too old for the plugin. Install {OLDEST} or newer.")
    return builds[0]


def _environment(model: str | Path, operation: Operation) -> dict[str, str]:
    """Return the environment in which vLLM loads the plugin, and the plugin finds its options."""
    access, log = operation.access, operation.route_log
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise OptionError("VLLM_USE_RUST_FRONTEND would leave out the router and the deltas")
    points = metadata.entry_points()
    # An editable install keeps the entry point of the version that was installed, and vLLM would
    # pass over one whose module has moved, and serve the bare centre.
    found = points.select(group=PLUGIN_GROUP, name=PLUGIN)
    if f"{__package__}.plugin" not in {point.module for point in found}:
        raise OptionError("vLLM cannot find the plugin. In the clone, pip install '.[serve]'.")
    # Naming any plugin turns off those that vLLM would have loaded by itself.
    groups = [name for name in points.groups if name.startswith("vllm.") and name != PLUGIN_GROUP]
    usual = ",".join(name for group in groups for name in points.select(group=group).names)
    plugins = ",".join(filter(None, [os.environ.get("VLLM_PLUGINS", usual), PLUGIN]))
    ours = {"VLLM_PLUGINS": plugins, HOSTS_VARIABLE: ",".join(access.allowed_hosts)}
    ours[NO_KEY_VARIABLE] = "1" if not access.keys and not access.loopback else "0"
    ours |= {KEYS_VARIABLE: str(access.keys_file or ""), LOG_VARIABLE: str(log.path if log else "")}
    ours |= {REQUESTS_VARIABLE: str(operation.max_requests), SOURCE_VARIABLE: str(model)}
    ours[API_KEY_VARIABLE] = access.keys[0] if access.keys else ""
    # vLLM's own check knows only one key, so the plugin alone checks limited ones.
    ours["VLLM_API_KEY"] = "" if access.keys_file else ours[API_KEY_VARIABLE]
    return {**os.environ, **ours}


def vllm_flags(name: str, given: Sequence[str]) -> list[str]:
    """Return the flags that an export needs, less those that are `given`, and then those."""
    options, named = {"served-model-name": name} | vllm_options(), {*map(flag_name, given)}
    flags = [
        f"--{option}" if value is True else f"--{option}={value}"
        for option, value in options.items()
        if f"--{option}" not in named
    ]
    return [*flags, *given]


def serve_on_vllm(
    model: str | Path, name: str, flags: Sequence[str], operation: Operation, drain_seconds: float
) -> None:
    """Run vLLM on a merge or an export until it stops."""
    # The `vllm` command fails under any other name. Only it can start several API servers.
    program = ["vllm.entrypoints.cli.main", "serve"]
    if check_version() != "vllm":
        program = ["vllm.entrypoints.openai.api_server", "--model"]
    refuse_flags(flags, REFUSED)
    environment = _environment(model, operation)
    flags = [f"--shutdown-timeout={math.ceil(drain_seconds) + LAST_WORDS_SECONDS}", *flags]
    if operation.access.keys_file:
        flags.append(f"--middleware={PLUGIN_CHECK}")
    with exported(model, "vllm") as folder:
        # A fault is reported now in one line, and not after vLLM has loaded the centre.
        VllmManifest.read(folder, "vllm")
        command = [sys.executable, "-m", *program, folder, *vllm_flags(name, flags)]
        with (
            # vLLM's processes inherit this, and only those with the plugin then take the signal.
            handling("SIGHUP", signal.SIG_IGN),
            running(command, drain_seconds, env=environment) as process,
            handling("SIGHUP", lambda *_: _pass_on_sighup(process)),
        ):
            if process.wait():
                raise stopped("vLLM", process)


def _pass_on_sighup(process: subprocess.Popen[bytes]) -> None:
    """Signal every process of vLLM's, since it may have several API servers."""
    with suppress(ProcessLookupError):
        (os.killpg if sys.platform == "linux" else os.kill)(process.pid, signal.SIGHUP)
