"""Give a running vLLM the experts of each version. Its centre cannot change."""

import asyncio
import sys
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mediator_hf.exporting.vllm_format import OPTIONS_FILE
from mediator_hf.exporting.vllm_manifest import WORKER, Capacity, VllmManifest
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.checksums import read_checksums
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.files import CONFIG, SHARDS, WEIGHTS, find_files, read_json
from mediator_hf.serving.engines.launching import exported
from mediator_hf.serving.export_preparation import ExportPreparer
from mediator_hf.serving.loading import Loader, pinned
from mediator_hf.serving.version import Version

from .engine import TITLE, VllmEngine
from .expert_store import ExpertStore


class VllmLoader(Loader):
    """Loads versions of `model` into vLLM's `client`, which was started on its `first_export`.

    It must be made on the client's event loop, and be used from another thread.
    """

    def __init__(self, model: str, names: Sequence[str], client: Any, first_export: Path) -> None:
        super().__init__(model)
        self.names, self.client, self.first_export = names, client, first_export
        self.loop = asyncio.get_running_loop()

    def open(self, source: MergedRepository, served: Version | None) -> Version:
        with ExitStack() as resources:
            folder = self.first_export
            if served is not None:
                folder = resources.enter_context(exported(pinned(source), "vllm", apart=True))
            manifest, centre = VllmManifest.read(folder, "vllm"), _centre(folder)
            if served is not None and centre != served.centre:
                raise OptionError("The new version has another centre, so vLLM must be restarted.")
            capacity = self._capacity(folder)
            if lacking := capacity.lacks(manifest.capacity):
                raise OptionError(f"This version needs {lacking}, so vLLM must be restarted.")
            context = self.client.model_config.max_model_len
            preparer = ExportPreparer(self.names, folder, TITLE, context)
            engine = VllmEngine(self.client, ExpertStore(folder, manifest, capacity))
            if served is None:
                self._wait_for(engine.check_probes())
            version = Version(source.source.folder, preparer, engine, centre)
            # Experts are read from a temporary export for as long as it is served.
            version.resources.enter_context(resources.pop_all())
        for note in preparer.notes():
            print(note, file=sys.stderr, flush=True)
        return version

    def _capacity(self, folder: Path) -> Capacity:
        """Return what vLLM's workers have made room for, unless they are not ours."""
        if self.client.vllm_config.parallel_config.worker_cls != WORKER:
            raise OptionError(f"the deltas need our worker. Add --config {folder / OPTIONS_FILE}.")
        replies = self._wait_for(self.client.collective_rpc("delta_capacity"))
        return Capacity.model_validate_json(replies[0])

    def _wait_for(self, call: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(call, self.loop).result()


def _centre(export: Path) -> list[object]:
    """Return what is equal for two exports if vLLM would load the same model from them."""
    checksums, config = read_checksums(export), read_json(export / CONFIG)
    # The server gives vLLM each request's end tokens.
    shape = {n: value for n, value in config.items() if not n.endswith(("_version", "_token_id"))}
    return [shape, *map(checksums.get, find_files([WEIGHTS, SHARDS], export))]
