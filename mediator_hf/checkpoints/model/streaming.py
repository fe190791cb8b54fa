"""Run a stock model whose weights are read for one module at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from mediator_hf.checkpoints import meta_model
from mediator_hf.runtime.routed_modules import is_linear

# This returns the tensor of a given name.
Reader = Callable[[str], Tensor]
Fetcher = Callable[[str, torch.dtype], Tensor]
# This gets a parameter's name and value, and returns the tensor to use in its place.
OutsideReadHook = Callable[[str, Tensor], Tensor]


def parameter_names(model: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """Map each module that has parameters to their full names, by attribute.

    Tied parameters share the first name.
    """
    names = {parameter: name for name, parameter in model.named_parameters()}
    by_module: dict[nn.Module, dict[str, str]] = {}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            by_module.setdefault(module, {})[attribute] = names[parameter]
    return by_module


class StreamedParameters(dict[str, Any]):
    """This replaces a module's `_parameters`, and holds real weights only while it runs.

    At other times it holds placeholders. Code that reads a parameter from outside the module's
    forward gets it fetched for that use alone.
    """

    def __init__(
        self, module: nn.Module, names: dict[str, str], fetch: Fetcher, dtype: torch.dtype
    ) -> None:
        super().__init__(module._parameters)
        self.dtypes = {
            attribute: dtype if attribute == "weight" else torch.float32 for attribute in names
        }
        self.names, self.fetch, self.placeholders = names, fetch, dict(module._parameters)
        self.outside_read_hook: OutsideReadHook = lambda name, tensor: tensor

    def __getitem__(self, attribute: str) -> Any:
        value = super().__getitem__(attribute)
        if attribute in self.names and value is self.placeholders[attribute]:
            return self.outside_read_hook(
                self.names[attribute], self.fetch(self.names[attribute], torch.float32)
            )
        return value

    def load(self, module: nn.Module, args: Any) -> None:
        self.update(
            {
                attribute: self.fetch(name, self.dtypes[attribute])
                for attribute, name in self.names.items()
            }
        )

    def unload(self, module: nn.Module, args: Any, output: Any) -> None:
        self.update(self.placeholders)


def hook_outside_reads(model: nn.Module, outside_read_hook: OutsideReadHook) -> None:
    """Pass each streamed parameter through a hook when code outside its module reads it."""
    for module in model.modules():
        if isinstance(module._parameters, StreamedParameters):
            module._parameters.outside_read_hook = outside_read_hook


def products_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which matrix products are computed in this dtype."""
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
    """Return an fp32 model that calls `read` as it runs, and keeps up to `keep_bytes` of weights.

    With another `linear_dtype`, it must run under `products_in` that dtype. On a CPU, plain
    attention is a few times quicker than the fused kind if there are only `short_rows`.
    """
    eager = short_rows and device.type == "cpu"
    model = meta_model(config, **({"attn_implementation": "eager"} if eager else {}))
    # Packed rows have no mask, and some models warn if one then starts with the padding token.
    vars(model.config)["pad_token_id"] = None
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        value = read(name).to(buffer.dtype) if name in saved else buffer
        setattr(model.get_submodule(owner), attribute, value.to(device))
    # A head that is the embedding is the largest tensor, and is not worth building twice.
    keeps_tied = short_rows and linear_dtype == torch.float32
    tied = set(model.all_tied_weights_keys.values()) if keeps_tied else set()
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
