"""Runs a stock model whose weights are read for one module at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mediator_hf.checkpoints import meta_model

Reader = Callable[[str], Tensor]


def parameter_names(model: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """For each module with parameters, their full names. Tied ones share the first name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    owned = {
        module: {own: names[parameter] for own, parameter in module.named_parameters(recurse=False)}
        for module in model.modules()
    }
    return {module: own for module, own in owned.items() if own}


def streamed_model(
    config: PreTrainedConfig, read: Reader, device: torch.device, keep_bytes: int = 0
) -> PreTrainedModel:
    """An fp32 model that calls `read` as it runs. It may keep up to `keep_bytes` of weights."""
    model = meta_model(config)
    # Packed rows have no mask, and some models warn if one then starts with the padding token.
    model.config.pad_token_id = None
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        owner, _, own = name.rpartition(".")
        value = read(name).to(buffer.dtype) if name in saved else buffer
        setattr(model.get_submodule(owner), own, value.to(device))
    kept: dict[str, Tensor] = {}

    def fetch(name: str) -> Tensor:
        nonlocal keep_bytes
        tensor = kept[name] if name in kept else read(name).to(device, torch.float32)
        if name not in kept and tensor.nbytes <= keep_bytes:
            kept[name], keep_bytes = tensor, keep_bytes - tensor.nbytes
        return tensor

    def load(names: dict[str, str], module: Any, args: Any) -> None:
        module._parameters.update({own: fetch(name) for own, name in names.items()})

    def unload(placeholders: dict[str, Any], module: Any, args: Any, output: Any) -> None:
        module._parameters.update(placeholders)

    for module, names in parameter_names(model).items():
        module.register_forward_pre_hook(partial(load, names))
        module.register_forward_hook(partial(unload, dict(module._parameters)), always_call=True)
    return model
