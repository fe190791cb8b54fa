"""Runs a stock model whose weights are read for one module at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mediator_hf.checkpoints import meta_model

Reader = Callable[[str], Tensor]
Lender = Callable[[str, Tensor], Tensor]


def parameter_names(model: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """For each module with parameters, their full names. Tied ones share the first name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    owned = {
        module: {own: names[parameter] for own, parameter in module.named_parameters(recurse=False)}
        for module in model.modules()
    }
    return {module: own for module, own in owned.items() if own}


class StreamedParameters(dict[str, Any]):
    """A module's parameters. Outside its forward they are placeholders, so code that borrows one
    gets it read for that use alone."""

    def __init__(self, module: nn.Module, names: dict[str, str], fetch: Reader) -> None:
        super().__init__(module._parameters)
        self.names, self.fetch, self.placeholders = names, fetch, dict(module._parameters)
        self.lend: Lender = lambda name, tensor: tensor

    def __getitem__(self, own: str) -> Any:
        value = super().__getitem__(own)
        if own in self.names and value is self.placeholders[own]:
            return self.lend(self.names[own], self.fetch(self.names[own]))
        return value

    def load(self, module: nn.Module, args: Any) -> None:
        self.update({own: self.fetch(name) for own, name in self.names.items()})

    def unload(self, module: nn.Module, args: Any, output: Any) -> None:
        self.update(self.placeholders)


def on_borrowing(model: nn.Module, lend: Lender) -> None:
    """Pass a streamed model's parameters through `lend` when they are read from outside."""
    for module in model.modules():
        if isinstance(module._parameters, StreamedParameters):
            module._parameters.lend = lend


def streamed_model(
    config: PreTrainedConfig, read: Reader, device: torch.device, keep_bytes: int = 0
) -> PreTrainedModel:
    """An fp32 model that calls `read` as it runs. It may keep up to `keep_bytes` of weights."""
    model = meta_model(config)
    # Packed rows have no mask, and some models warn if one then starts with the padding token.
    vars(model.config)["pad_token_id"] = None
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

    for module, names in parameter_names(model).items():
        module._parameters = parameters = StreamedParameters(module, names, fetch)
        module.register_forward_pre_hook(parameters.load)
        module.register_forward_hook(parameters.unload, always_call=True)
    return model
