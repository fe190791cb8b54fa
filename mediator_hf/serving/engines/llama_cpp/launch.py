"""Start llama-server on a private port, for each version that is to be served."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import aiohttp

from mediator_hf.exporting import llama_cpp
from mediator_hf.exporting.manifest import GGUF_MODEL, Manifest
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.engines.launching import (
    exported,
    is_export,
    refuse_flags,
    running,
    stopped,
)
from mediator_hf.serving.engines.probing import check_adapted
from mediator_hf.serving.export_preparation import ExportPreparer
from mediator_hf.serving.loading import Loader, pinned
from mediator_hf.serving.version import Version

from .engine import TITLE, LlamaCppEngine, LlamaServer

SERVER = "llama-server"
POLL_SECONDS = 0.1
REFUSED: dict[tuple[str, ...], str] = {
    ("--cache-ram", "-cram"): "would reuse one expert's cached prompt for another",
    ("--lora", "--lora-scaled"): "would take the place of the experts' adapters",
    (
        *("--model", "-m", "--model-url", "-mu", "--hf-repo", "-hf", "-hfr", "--hf-file", "-hff"),
        *("--docker-repo", "-dr", "--models-dir", "--models-preset"),
    ): "names weights that are not the merge's",
    ("--api-prefix", "--api-key-file", "--ssl-key-file", "--ssl-cert-file"): (
        "is for llama-server's own port, which only this server uses"
    ),
}


def check_version() -> None:
    """Refuse an old llama-server. It is judged by its flags, since some builds have no number."""
    usage = llama_cpp.output_of(SERVER, "--help")
    if "--cache-ram" not in usage or "comma-separated" not in usage.partition("--lora ")[2][:200]:
        raise OptionError(f"{llama_cpp.find(SERVER)} is too old. Install build 9222 or newer.")


def server_flags(folder: Path, manifest: Manifest, port: int) -> list[object]:
    """Return the flags that make llama-server load the export in `folder`, and listen on `port`."""
    files = [manifest.adapter(folder, name) for name in manifest.adapters]
    files += [manifest.probe(folder, kind) for kind in manifest.probes]
    flags: list[object] = ["--model", folder / GGUF_MODEL, "--host", "127.0.0.1", "--port", port]
    # That cache knows a prompt by its tokens alone, whichever adapters read it.
    flags += ["--cache-ram", 0]
    if files:
        flags += ["--lora", llama_cpp.listed(files), "--lora-init-without-apply"]
    return flags


class LlamaCppLoader(Loader):
    """Starts a llama-server for each version, since one cannot take other adapters as it runs.

    If one stops by itself, it becomes the `stopped_process`, and `has_stopped` is set.
    """

    def __init__(
        self, model: str | Path, name: str, flags: Sequence[str], quantization: str | None
    ) -> None:
        check_version()
        refuse_flags(flags, REFUSED)
        if quantization is not None and is_export(model):
            raise OptionError(
                f"{model} is an export already; give --quantization to `mediator export`"
            )
        super().__init__(model)
        self.name, self.flags, self.quantization = name, flags, quantization
        self.stopped_process: subprocess.Popen[bytes] | None = None
        self.has_stopped = threading.Event()

    def open(self, source: MergedRepository, served: Version | None) -> Version:
        with ExitStack() as resources:
            export = exported(pinned(source), TITLE, self.quantization, served is not None)
            folder = resources.enter_context(export)
            manifest, key = Manifest.read(folder, TITLE), secrets.token_hex()
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            # By default several requests share one context, and all fail when it is full.
            slots = () if "LLAMA_ARG_N_PARALLEL" in os.environ else ("--parallel", 1)
            ours = server_flags(folder, manifest, port)
            command = [llama_cpp.find(SERVER), *slots, *self.flags, *ours]
            environment = {**os.environ, "LLAMA_API_KEY": key}
            process = resources.enter_context(running(command, env=environment))
            server = LlamaServer(f"http://127.0.0.1:{port}", key, manifest)
            context, slot_count = asyncio.run(_start(server, process))
            preparer = ExportPreparer([self.name], folder, TITLE, context)
            for note in preparer.notes():
                print(note, file=sys.stderr, flush=True)
            engine = LlamaCppEngine(server, preparer.tokenizer, slot_count)
            version = Version(source.source.folder, preparer, engine)
            resources.callback(self._watch(process).set)
            version.resources = resources.pop_all()
            return version

    def _watch(self, process: subprocess.Popen[bytes]) -> threading.Event:
        """Report the end of a process, unless the event that is returned has been set by then."""
        closing = threading.Event()

        def watch() -> None:
            process.wait()
            if not closing.is_set():
                self.stopped_process = process
                self.has_stopped.set()

        threading.Thread(target=watch, daemon=True).start()
        return closing


async def _start(server: LlamaServer, process: subprocess.Popen[bytes]) -> tuple[int, int]:
    """Wait for the server and check it. Return its context's length and its number of slots."""
    while process.poll() is None:
        with suppress(aiohttp.ClientConnectionError):
            try:
                properties = await server.json("/props")
                await check_adapted(TITLE, server.probes, server.score)
                return properties["default_generation_settings"]["n_ctx"], properties["total_slots"]
            except aiohttp.ClientResponseError as error:
                # It answers 503 while it loads the model.
                if error.status != 503:
                    raise OptionError(f"{SERVER} does not answer as expected: {error}") from error
        await asyncio.sleep(POLL_SECONDS)
    raise stopped(SERVER, process)
