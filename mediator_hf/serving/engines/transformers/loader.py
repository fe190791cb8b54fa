"""Load each version of a merge into this process."""

import logging
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mediator_hf.devices import BEST, gpu_with_room, usable_device
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.expert_memory import ExpertMemory
from mediator_hf.runtime.files import CONFIG
from mediator_hf.runtime.paging import PagedExperts, parse_memory
from mediator_hf.serving.engines.launching import is_export
from mediator_hf.serving.engines.quantization import quantization_config
from mediator_hf.serving.kept_files import KeptFiles
from mediator_hf.serving.loading import Loader
from mediator_hf.serving.preparation import Preparer
from mediator_hf.serving.served_model import ServedModel
from mediator_hf.serving.version import Version, content_hash

from .centre_sharing import CannotShareError, with_same_centre
from .engine import TransformersEngine

logger = logging.getLogger(__name__)

MIN_CACHE_TOKENS = 128
# A quantiser leaves embeddings alone and adds scales, which take about this many bits a weight.
QUANTIZER_EXTRA_BITS = 2


class TransformersLoader(Loader):
    """Loads a merge with `serve`'s options, which it checks at once."""

    def __init__(
        self,
        model: str | Path,
        name: str,
        device: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        cache_tokens: int | None = None,
        expert_memory: int | str | None = None,
    ) -> None:
        super().__init__(model)
        self.name, self.device, self.dtype = name, device, dtype
        self.quantization, self.cache_tokens = quantization, cache_tokens
        # All versions share one memory, so that a reload stays within it too.
        self.expert_memory = parse_memory(expert_memory)
        self.place = usable_device(device)
        if cache_tokens not in (None, 0) and not (
            isinstance(cache_tokens, int) and cache_tokens >= MIN_CACHE_TOKENS
        ):
            raise OptionError(
                f"kv_cache_tokens is 0, or a whole number from {MIN_CACHE_TOKENS} up; "
                f"got {cache_tokens!r}"
            )
        self._options(MergedRepository(model))

    def read_later(self, source: MergedRepository) -> set[str]:
        return source.paged_files(self.expert_memory)

    def open(self, source: MergedRepository, served: Version | None) -> Version:
        options, tokenizer = self._options(source), source.tokenizer()
        source.fetch_weights(self.read_later(source))
        folder, model = source.source.folder, None
        files = [folder / name for name in source.source.centre_files()]
        saved = source.json(CONFIG)
        centre = [saved.get(name) for name in ("text_config", "dtype", "quantization_config")]
        centre += [source.stored_format == FORMAT_VERSION or saved, *map(content_hash, files)]
        try:
            if served is not None and served.centre == centre:
                model = _around_centre(served, folder, files, self.expert_memory)
            if model is None:
                options |= {"device_map": self._device_map(source)}
                model = ServedModel.from_pretrained(folder, **options)
        except (ImportError, RuntimeError) as error:
            raise RepositoryError(f"cannot serve {source.name}: {error}") from error
        preparer = Preparer(self.name, model, tokenizer)
        engine = TransformersEngine(model, tokenizer, self.cache_tokens)
        if served is None:
            print(engine.summary, file=sys.stderr, flush=True)
        with ExitStack() as on_failure:
            on_failure.callback(engine.close)
            version = Version(folder, preparer, engine, centre)
            if isinstance(model.experts, PagedExperts):
                _read_on_demand(model.experts, source, version)
            on_failure.pop_all()
        return version

    def _device_map(self, source: MergedRepository) -> str:
        """Return one GPU if the merge fits one. "auto" would spread it, and so stop batching."""
        if self.device != BEST or self.place.type != "cuda":
            return self.device
        sizes, saved = source.source.sizes, source.config().dtype or torch.float32
        centre = sum(sizes[name] for name in source.source.centre_files())
        files = source.source.expert_and_router_files
        deltas = sum(sizes.get(name, 0) for name, expert_id in files.items() if expert_id)
        loaded = saved if self.dtype == "auto" else getattr(torch, self.dtype)
        growth = centre_growth = loaded.itemsize / saved.itemsize
        if self.quantization is not None:
            bits = 4 if self.quantization.endswith("4bit") else 8
            centre_growth = (bits + QUANTIZER_EXTRA_BITS) / 8 / saved.itemsize
        # Of the deltas, only whole tensors take the model's dtype.
        deltas_in_memory = deltas * max(growth, 1)
        if isinstance(self.expert_memory, ExpertMemory):
            deltas_in_memory = min(deltas_in_memory, self.expert_memory.limit)
        return gpu_with_room(centre * centre_growth + deltas_in_memory) or self.device

    def _options(self, source: MergedRepository) -> dict[str, Any]:
        """Return the arguments with which from_pretrained() loads this merge."""
        if is_export(source.source.folder):
            raise OptionError(
                f"{source.name} is an export for another engine; name that with --engine"
            )
        config = source.config()
        options: dict[str, Any] = {"dtype": self.dtype, "expert_memory": self.expert_memory}
        if getattr(config, "quantization_config", None):
            if self.quantization is not None:
                raise OptionError(
                    "this merge was saved quantised, so serve it without `quantization`"
                )
            # Quantised tensors cannot be copied out of their files one by one.
            options["disable_mmap"] = True
        elif self.quantization is not None:
            saved = config.dtype or torch.float32
            dtype = saved if self.dtype == "auto" else getattr(torch, self.dtype)
            method = self.quantization
            options["quantization_config"] = quantization_config(method, self.place, dtype)
        return options


def _read_on_demand(experts: PagedExperts, source: MergedRepository, version: Version) -> None:
    """Let a version find its experts' files, whatever becomes of its folder or its branch."""
    if source.source.hub_id:
        experts.files.download = source.download
    else:
        experts.files = KeptFiles(source.source.folder, experts.records)
        version.resources.callback(experts.files.close)
    version.paged_experts = experts


def _around_centre(
    served: Version, folder: Path, files: list[Path], expert_memory: Any
) -> ServedModel | None:
    """Return the merge in `folder` around the served centre, or None if that cannot be shared."""
    assert isinstance(served.engine, TransformersEngine)
    if not served.engine.backbone.on_one_device:
        return None
    try:
        return with_same_centre(served.preparer.model, folder, files, expert_memory)
    except CannotShareError as error:
        logger.warning("The centre is loaded again, since it cannot be shared: %s", error)
        return None
