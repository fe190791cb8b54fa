"""Write the centre and the adapters in the form that vLLM loads, with the flags that it needs."""

from collections import defaultdict
from pathlib import Path

import torch
import yaml
from torch import Tensor

from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .adapters import Adapter, Factors
from .engine_adapters import EngineAdapters
from .manifest import PROBE_SCALE, Manifest
from .report import ExportReport
from .stock import write_stock

OPTIONS_FILE = "vllm.yaml"
PLUGIN_CHECK = "mediator_hf.serving.engines.vllm.plugin.RequirePlugin"
# A request with more biased or banned tokens would stop vLLM's worker.
MAX_BIASES = 1024


def check_vocabulary(config: MediatorConfig) -> None:
    """Refuse a merge in which an expert lacks more tokens than vLLM can ban."""
    for expert in config.experts:
        if (count := sum(stop - start for start, stop in expert.unknown_tokens)) > MAX_BIASES:
            raise OptionError(
                f"{expert.name} lacks {count:,} tokens that other experts added, and vLLM can "
                f"keep it from writing only {MAX_BIASES:,}. Use another engine."
            )


def write_vllm(adapters: EngineAdapters, folder: Path) -> ExportReport:
    """Write an export for vLLM into `folder`: the centre, adapters, probes and options."""
    model, changing = adapters.model, adapters.changing
    owners = sorted({owner for adapter in changing.values() for owner in adapter.factors})
    probes = _probes(model, owners)
    ranks = [adapters.blend_rank(), *(mix.rank for mix in adapters.mixes.values())]
    slot = adapters.target.slot_rank(max(ranks))
    manifest = Manifest(engine="vllm", adapters=[*changing], probes=[*probes], max_lora_rank=slot)
    write_stock(model, None, folder)
    for name, adapter in changing.items():
        adapter.save(manifest.adapter(folder, name), model.dtype)
    for kind, probe in probes.items():
        probe.save(manifest.probe(folder, kind), model.dtype)
    manifest.write(folder)
    options = manifest.vllm_options()
    flags = {"enable-lora": bool(options)} | options | {"middleware": PLUGIN_CHECK}
    text = yaml.safe_dump(flags, sort_keys=False)
    (folder / OPTIONS_FILE).write_text(text, encoding="utf-8")

    sizes = {name: weight_bytes(manifest.adapter(folder, name)) for name in changing}
    report = adapters.report(weight_bytes(folder), sizes)
    if options:
        slot_bytes = slot * _channels(model, manifest.probes) * model.dtype.itemsize
        report.notes.insert(
            0,
            f"vLLM pads each of its {options['max-loras']} slots to rank {slot}, which the widest "
            f"blend needs. A slot takes about {slot_bytes / 1e6:,.1f} MB.",
        )
    return report


def _kind(owner: str) -> str:
    """Return the last part of a module's name, such as q_proj."""
    return owner.rpartition(".")[2]


def _channels(model: MediatorForCausalLM, kinds: list[str]) -> int:
    """Return the inputs plus the outputs of all the modules of these kinds."""
    modules = model.backbone.named_modules()
    return sum(sum(module.weight.shape) for name, module in modules if _kind(name) in kinds)


def _probes(model: MediatorForCausalLM, owners: list[str]) -> dict[str, Adapter]:
    """Return a large random adapter of rank 1 for each kind of module among `owners`."""
    generator = torch.Generator().manual_seed(0)

    def signs(*shape: int) -> Tensor:
        return PROBE_SCALE * torch.randn(shape, generator=generator).sign()

    by_kind: dict[str, dict[str, Factors]] = defaultdict(dict)
    for owner in owners:
        rows, columns = model.backbone.get_submodule(owner).weight.shape
        by_kind[_kind(owner)][owner] = signs(rows, 1), signs(1, columns)
    return {kind: Adapter(model, factors) for kind, factors in by_kind.items()}
