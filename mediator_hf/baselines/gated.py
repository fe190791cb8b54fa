"""Build and save the baselines that put a gate before each MLP."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints import InputMetadata, meta_model
from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.job.work import Work
from mediator_hf.options import MergeOptions
from mediator_hf.recipes.recipe import Recipe
from mediator_hf.repository.storage.shards import finish_shards, shard_limit, write_shards
from mediator_hf.repository.writer import stored_as
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.routers import decoder_layers

from .modeling_gated import GatedModel
from .static import with_buffers
from .training import training_memory, training_work


class GatedRecipe(Recipe):
    """A recipe that keeps every expert's MLPs, and trains gates to mix them."""

    @classmethod
    def extra_size(cls, options: MergeOptions, metadata: InputMetadata) -> float:
        return len(options.experts)

    @classmethod
    def work(
        cls, options: MergeOptions, metadata: InputMetadata, is_long: bool = True
    ) -> dict[str, Work]:
        return super().work(options, metadata) | training_work(options, metadata)

    @classmethod
    def extra_memory(cls, options: MergeOptions) -> float:
        return training_memory(options)


def _is_plain(mlp: nn.Module) -> bool:
    """Return whether an MLP takes one input, and holds weights only in linear layers."""
    owners = [module for module in mlp.modules() if list(module.parameters(recurse=False))]
    linear = all(isinstance(module, nn.Linear | Conv1D) for module in owners)
    return linear and len(inspect.signature(mlp.forward).parameters) == 1


def mlp_names(job: Job) -> list[str]:
    """Return the module name of each layer's MLP. Refuse a model whose MLPs cannot be gated."""
    model = meta_model(job.pool.config)
    prefix, layers = decoder_layers(model)
    names: list[str] = []
    for index in range(len(layers)):
        depth = prefix.count(".") + 3
        owners = {".".join(name.split(".")[:depth]) for name in job.layout.mlp(index)}
        if len(owners) != 1 or not _is_plain(model.get_submodule(*owners)):
            raise CheckpointError(
                f"{job.options.recipe} needs each layer's MLP to be one module of linear layers "
                f"with one input, which it is not in models of type {job.pool.config.model_type!r}"
            )
        names += owners
    return names


def gated_model(
    job: Job,
    kind: type[GatedModel],
    shared: Reader,
    spread: Callable[[str, str], dict[str, Tensor]],
    **settings: Any,
) -> GatedModel:
    """Return the frozen model in fp32, with gates' weights drawn from N(0, 0.01²) and biases of 0.

    `shared` reads each parameter outside the MLPs. `spread(mlp, name)` returns the tensors that
    replace one parameter of an MLP, by their names in the gated MLP.
    """
    mlps = mlp_names(job)
    config = kind.config_class(
        text_config=copy.deepcopy(job.pool.config),
        expert_names=list(job.pool.experts),
        mlps=mlps,
        **settings,
    )
    with init_empty_weights(include_buffers=False):
        model = kind(config)
    tensors: dict[str, Tensor] = {}
    read = with_buffers(job, shared)
    for name in job.pool.shapes:
        if mlp := next((mlp for mlp in mlps if name.startswith(f"{mlp}.")), None):
            replaced = spread(mlp, name.removeprefix(f"{mlp}."))
            tensors |= {f"{mlp}.{key}": tensor for key, tensor in replaced.items()}
        else:
            tensors[name] = read(name)
    generator = torch.Generator().manual_seed(job.options.seed)
    for mlp, gate in zip(mlps, gates(model), strict=True):
        for name, blank in gate.named_parameters(f"{mlp}.gate"):
            deviation = 0.01 if blank.ndim > 1 else 0.0
            tensors[name] = deviation * torch.randn(blank.shape, generator=generator)
    model.backbone.load_state_dict(tensors, strict=False, assign=True)
    model.backbone.tie_weights()
    return model.to(job.device).requires_grad_(False).eval()


def gates(model: GatedModel) -> nn.ModuleList:
    """Return the gate of each MLP, in the order of the layers."""
    return nn.ModuleList(model.backbone.get_submodule(f"{mlp}.gate") for mlp in model.config.mlps)


def save_gated(job: Job, model: GatedModel) -> None:
    """Write the model's shards and config, and the modeling files that load it anywhere."""
    dtype, config = job.pool.dtype, model.config
    parameters = (
        (name, stored_as(parameter, dtype, name)) for name, parameter in model.named_parameters()
    )
    buffers = model.backbone.named_buffers()
    saved = ((f"backbone.{name}", buffer) for name, buffer in buffers if name in job.pool.shapes)
    write_shards(job.folder, "parameters", parameters, shard_limit(job.pool.model_bytes))
    write_shards(job.folder, "buffers", saved)
    config.shard_ids = finish_shards(job.folder)
    config.architectures = [type(model).__name__]
    config.dtype = config.text_config.dtype = dtype
    custom_object_save(model, job.folder, config=config)
    config.save_pretrained(job.folder)
