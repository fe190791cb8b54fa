"""Give a running vLLM the adapters of each version. Its centre cannot change."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mediator_hf.exporting.manifest import Manifest
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.checksums import read_checksums
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.files import CONFIG, SHARDS, WEIGHTS, find_files, read_json
from mediator_hf.serving.engines.launching import exported
from mediator_hf.serving.export_preparation import ExportPreparer
from mediator_hf.serving.loading import Loader, pinned
from mediator_hf.serving.version import Version

from .engine import TITLE, VllmEngine
from .launch import check_lora_config
from .rounding import normalised, rounded_route, rounded_weights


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
            manifest, centre = Manifest.read(folder, "vllm"), _centre(folder)
            if served is not None and centre != served.centre:
                raise OptionError("The new version has another centre, so vLLM must be restarted.")
            check_lora_config(self.client.vllm_config.lora_config, manifest, folder)
            context = self.client.model_config.max_model_len
            preparer = ExportPreparer(self.names, folder, TITLE, context)
            blend, steps = preparer.config.fallback_blend, manifest.blend_steps
            preparer.rounded = lambda route: rounded_route(route, blend, steps)
            engine = VllmEngine(self.client, folder, manifest)
            common = [rounded_weights(normalised(blend), blend, steps)] if blend else []
            asyncio.run_coroutine_threadsafe(engine.start(common), self.loop).result()
        for note in preparer.notes():
            print(note, file=sys.stderr, flush=True)
        return Version(source.source.folder, preparer, engine, centre)


def _centre(export: Path) -> list[object]:
    """Return what is equal for two exports if vLLM would load the same model from them."""
    checksums, config = read_checksums(export), read_json(export / CONFIG)
    # The server gives vLLM each request's end tokens.
    shape = {n: value for n, value in config.items() if not n.endswith(("_version", "_token_id"))}
    return [shape, *map(checksums.get, find_files([WEIGHTS, SHARDS], export))]
