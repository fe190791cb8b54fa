"""Runs a stock model whose weights are read for one module at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mediator_hf.checkpoints import meta_model
from mediator_hf.runtime.routed_modules import is_linear

Reader = Callable[[str], Tensor]
Fetcher = Callable[[str, torch.dtype], Tensor]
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

    def __init__(
        self, module: nn.Module, names: dict[str, str], fetch: Fetcher, dtype: torch.dtype
    ) -> None:
        super().__init__(module._parameters)
        self.dtypes = {own: dtype if own == "weight" else torch.float32 for own in names}
        self.names, self.fetch, self.placeholders = names, fetch, dict(module._parameters)
        self.lend: Lender = lambda name, tensor: tensor

    def __getitem__(self, own: str) -> Any:
        value = super().__getitem__(own)
        if own in self.names and value is self.placeholders[own]:
            return self.lend(self.names[own], self.fetch(self.names[own], torch.float32))
        return value

    def load(self, module: nn.Module, args: Any) -> None:
        self.update({own: self.fetch(name, self.dtypes[own]) for own, name in self.names.items()})

    def unload(self, module: nn.Module, args: Any, output: Any) -> None:
        self.update(self.placeholders)


def on_borrowing(model: nn.Module, lend: Lender) -> None:
    """Pass a streamed model's parameters through `lend` when they are read from outside."""
    for module in model.modules():
        if isinstance(module._parameters, StreamedParameters):
            module._parameters.lend = lend


def products_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)


def streamed_model(
    config: PreTrainedConfig,
    read: Reader,
    device: torch.device,
    keep_bytes: int = 0,
    linear_dtype: torch.dtype = torch.float32,
    short_rows: bool = False,
) -> PreTrainedModel:
    """An fp32 model that calls `read` as it runs. It may keep up to `keep_bytes` of weights.

    With another `linear_dtype`, it must run under `products_in` that dtype. On a CPU, plain
    attention is a few times quicker than the fused kind if there are only `short_rows`.
    """
    eager = short_rows and device.type == "cpu"
    model = meta_model(config, **({"attn_implementation": "eager"} if eager else {}))
    # Packed rows have no mask, and some models warn if one then starts with the padding token.
    vars(model.config)["pad_token_id"] = None
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        owner, _, own = name.rpartition(".")
        value = read(name).to(buffer.dtype) if name in saved else buffer
        setattr(model.get_submodule(owner), own, value.to(device))
    # A head that is the embedding is the largest tensor, and is not worth building twice.
    once = short_rows and linear_dtype == torch.float32
    tied = set(model.all_tied_weights_keys.values()) if once else set()
    kept: dict[tuple[str, torch.dtype], Tensor] = {}

    def fetch(name: str, dtype: torch.dtype) -> Tensor:
        nonlocal keep_bytes
        if (name, dtype) in kept:
            return kept[name, dtype]
        tensor = read(name).to(device, dtype)
        if tensor.nbytes <= keep_bytes or name in tied:
            kept[name, dtype], keep_bytes = tensor, keep_bytes - tensor.nbytes
        return tensor

    for module, names in parameter_names(model).items():
        dtype = linear_dtype if is_linear(module) else torch.float32
        module._parameters = parameters = StreamedParameters(module, names, fetch, dtype)
        module.register_forward_pre_hook(parameters.load)
        module.register_forward_hook(parameters.unload, always_call=True)
    return model
