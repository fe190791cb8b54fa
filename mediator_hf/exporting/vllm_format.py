"""Write the centre as a stock checkpoint, and beside it the packed deltas that our worker adds."""

from collections.abc import Collection, Mapping
from pathlib import Path

import yaml
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints import meta_model
from mediator_hf.compression.planning.targets import TARGETS, saved_names
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.files import EXPERT_SHARD, content_id
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routed_modules import tensor_layers, tied_names
from mediator_hf.runtime.routes import topic_route
from mediator_hf.runtime.wording import some

from .manifest import mix_adapter_name
from .report import AdapterReport, ExportReport
from .stock import write_stock
from .vllm_experts import packed, rank_of
from .vllm_manifest import (
    EXPERTS,
    PLUGIN_CHECK,
    Capacity,
    RoutedTensor,
    StoredExpert,
    VllmManifest,
    module_kind,
    vllm_options,
)

OPTIONS_FILE = "vllm.yaml"
# A request with more biased or banned tokens would stop vLLM's worker.
MAX_BIASES = 1024
# Workers make at least this much room, so that most later versions can be reloaded.
LEAST_RANK, LEAST_ROUTE_EXPERTS = 256, 4


def check_exportable(config: MediatorConfig, centre: PreTrainedModel, may_lose: bool) -> None:
    """Refuse a merge with more unknown tokens than vLLM can ban, or with deltas out of reach."""
    for expert in config.experts:
        if (count := sum(stop - start for start, stop in expert.unknown_tokens)) > MAX_BIASES:
            raise OptionError(
                f"{expert.name} lacks {count:,} tokens that other experts added, and vLLM can "
                f"keep it from writing only {MAX_BIASES:,}. Use another engine."
            )
    beyond = _changed_tensors(config) - TARGETS["vllm"].adaptable(centre)
    if beyond and not may_lose:
        raise OptionError(
            f"vLLM cannot add deltas to {some(sorted(beyond))}. Merge with --target vllm, or leave "
            "them out with `mediator export --accept-loss deltas`."
        )


def _changed_tensors(config: MediatorConfig) -> set[str]:
    return {
        name
        for expert in config.experts
        for name, spec in zip(config.tensor_names, expert.deltas, strict=True)
        if spec
    }


def write_vllm(model: MediatorForCausalLM, folder: Path) -> ExportReport:
    """Write the centre, the experts, the manifest and vLLM's options into `folder`."""
    config, centre = model.config, meta_model(model.config.text_config)
    reachable, saved = TARGETS["vllm"].adaptable(centre), saved_names(centre)
    write_stock(model, None, folder)
    report, experts = ExportReport("The centre", weight_bytes(folder)), {}
    (folder / EXPERTS).mkdir()
    for number, expert in enumerate(config.expert_names):
        deltas = {
            name: delta
            for index, name in enumerate(config.tensor_names)
            if (delta := model.experts.delta(number, str(index))) is not None
        }
        omitted = [name for name in deltas if name not in reachable]
        if deltas := {saved[name]: delta for name, delta in deltas.items() if name in reachable}:
            experts[expert] = _write_expert(deltas, folder / EXPERTS)
        size, rank = (
            experts[expert].bytes if deltas else 0,
            max([0, *map(rank_of, deltas.values())]),
        )
        report.adapters[expert] = AdapterReport(size, [], omitted, rank=rank)

    layers = getattr(config, "num_hidden_layers", 0) + 1
    mixes = _mixes(config, experts, layers)
    blended = config.top_k + max(len(config.fallback_blend or ()) - 1, 0)
    rank = max(adapter.rank for adapter in report.adapters.values())
    tensors = _routed_tensors(centre, _changed_tensors(config) & reachable, saved)
    owners = {centre.get_submodule(_owner(name)): _owner(saved[name]) for name in tensors}
    capacity = Capacity(
        tensors={saved[name]: tensor for name, tensor in tensors.items()},
        head=owners.get(centre.get_output_embeddings()),
        layers=layers,
        max_rank=max(LEAST_RANK, 1 << (rank - 1).bit_length()),
        max_route_experts=max(LEAST_ROUTE_EXPERTS, blended, *map(len, mixes.values())),
    )
    VllmManifest(capacity=capacity, experts=experts, mixes=mixes).write(folder)
    text = yaml.safe_dump(vllm_options() | {"middleware": PLUGIN_CHECK}, sort_keys=False)
    (folder / OPTIONS_FILE).write_text(text, encoding="utf-8")
    return report


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _write_expert(deltas: Mapping[str, Delta], folder: Path) -> StoredExpert:
    # They are copied, since safetensors refuses tensors that share memory.
    tensors = {key: tensor.clone() for key, tensor in packed(deltas).items()}
    expert_id = content_id(sorted(tensors.items()))
    save_file(tensors, folder / EXPERT_SHARD.format(expert_id), {"format": "pt"})
    return StoredExpert(id=expert_id, bytes=sum(tensor.nbytes for tensor in tensors.values()))


def _mixes(
    config: MediatorConfig, experts: Collection[str], layers: int
) -> dict[str, dict[str, list[float]]]:
    """Return each tuned topic's coefficients, by layer, for those of the `experts` that it uses."""
    mixes = {}
    for topic in filter(config.is_tuned, config.mixes):
        columns = topic_route(topic, config).coefficients[0].expand(layers, -1).T
        mixes[mix_adapter_name(topic)] = {
            name: column.tolist()
            for name, column in zip(config.expert_names, columns, strict=True)
            if name in experts and column.any()
        }
    return mixes


def _routed_tensors(
    centre: PreTrainedModel, changed: Collection[str], saved: Mapping[str, str]
) -> dict[str, RoutedTensor]:
    """Describe the parameters of each kind of module that has one of the `changed` ones."""
    aliases, parameters = tied_names(centre), dict(centre.named_parameters(remove_duplicate=False))
    kinds = {module_kind(name) for name in parameters if aliases.get(name, name) in changed}
    names = [name for name in saved if module_kind(name) in kinds]
    stored = [aliases.get(name, name) for name in names]
    return {
        name: RoutedTensor(
            stored_as=saved[stored_as],
            shape=list(parameters[name].shape),
            layer=layer,
            transposed=isinstance(centre.get_submodule(_owner(name)), Conv1D),
        )
        for name, stored_as, layer in zip(names, stored, tensor_layers(centre, stored), strict=True)
    }
