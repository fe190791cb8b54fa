"""Check an expert when it is first routed to, and put a copy where vLLM's workers read it.

A worker that met a missing or damaged file would stop vLLM, and a newer export may take the served
one's place at any time. So workers read only these copies.
"""

import asyncio
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mediator_hf.exporting.vllm_experts import check_deltas
from mediator_hf.exporting.vllm_manifest import EXPERTS, Capacity, VllmManifest
from mediator_hf.runtime.errors import ExpertError, OptionError, RepositoryError
from mediator_hf.runtime.files import EXPERT_SHARD
from mediator_hf.serving.kept_files import KeptFiles

from .tickets import Ticket


class ExpertStore:
    """The experts of the export in `folder`, for workers that have this `capacity`."""

    def __init__(self, folder: Path, manifest: VllmManifest, capacity: Capacity) -> None:
        self.manifest, self.capacity = manifest, capacity
        self.files = KeptFiles(folder / EXPERTS, {each.id for each in manifest.experts.values()})
        self.home = tempfile.TemporaryDirectory(prefix="mediator-experts-")
        self.copies: dict[str, asyncio.Future[None]] = {}

    async def ticket(self, scales: Mapping[str, float]) -> Ticket | None:
        """Return the ticket for experts and mixes at these `scales`, or None for the centre."""
        terms, names = self._terms(scales)
        if len(terms) > (most := self.capacity.max_route_experts):
            raise OptionError(
                f"This route blends {len(terms)} experts, but vLLM was started for {most}. Blend "
                "fewer, or raise max_route_experts in the export's engine.json."
            )
        for expert_id in terms:
            await self._ready(expert_id, names[expert_id])
        return Ticket(self.home.name, terms) if terms else None

    def _terms(self, scales: Mapping[str, float]) -> tuple[dict[str, list[float]], dict[str, str]]:
        """Return coefficients and names by id. Experts with equal deltas share one term."""
        sums: dict[str, torch.Tensor] = {}
        names = {}
        for source, scale in scales.items():
            for name, by_layer in self.manifest.mixes.get(source, {source: [1.0]}).items():
                if (expert := self.manifest.experts.get(name)) is not None:
                    coefficients = scale * torch.tensor(by_layer, dtype=torch.float32)
                    sums[expert.id], names[expert.id] = sums.get(expert.id, 0) + coefficients, name
        return {expert_id: total.tolist() for expert_id, total in sums.items()}, names

    async def _ready(self, expert_id: str, name: str) -> None:
        if (copy := self.copies.get(expert_id)) is None or (copy.done() and copy.exception()):
            # After a failure the next request tries again, since the file may have been mended.
            copy = asyncio.ensure_future(asyncio.to_thread(self._copy, expert_id))
            self.copies[expert_id] = copy
        try:
            # Others may be waiting for it too.
            await asyncio.shield(copy)
        except RepositoryError as error:
            raise ExpertError(f"The expert {name} cannot be loaded. {error}") from error
        except (OSError, SafetensorError) as error:
            raise ExpertError(f"The expert {name} cannot be copied to TMPDIR.") from error

    def _copy(self, expert_id: str) -> None:
        tensors = self.files.read(expert_id)
        check_deltas(tensors, self.capacity)
        save_file(tensors, Path(self.home.name, EXPERT_SHARD.format(expert_id)))

    def close(self) -> None:
        self.files.close()
        self.home.cleanup()
