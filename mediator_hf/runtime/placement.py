"""Loads each delta straight to the device of its layer, out of sight of quantisers and accelerate.

While transformers plans, loads and dispatches the backbone, the experts and the router are set
aside, and each layer carries an empty buffer as large as its deltas.
"""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import load_state_dict

from .errors import OptionError

SET_ASIDE = ("experts", "router")
STAND_IN = "delta_bytes"
PARALLEL_ARGUMENTS = ("tp_plan", "tp_size", "device_mesh", "distributed_config")


def check_arguments(arguments: dict[str, Any]) -> None:
    if arguments.get("offload_buffers"):
        raise OptionError("offload_buffers=True would put the deltas out of reach. Leave it out.")
    if given := [name for name in PARALLEL_ARGUMENTS if arguments.get(name) is not None]:
        raise OptionError(
            f"A merged model cannot be sharded with {given[0]}= in transformers. Use device_map= "
            "to spread its layers over devices. For tensor parallelism, serve it on vLLM, with "
            "`mediator serve DIR --engine vllm`."
        )


def entry_for(name: str, device_map: dict[str, Any]) -> Any:
    """The most specific entry that covers a name, or None."""
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)


def block_of(backbone: Any, tensor: str) -> nn.Module:
    """The module that a device map will keep whole with this tensor."""
    module = backbone
    for part in tensor.split(".")[:-1]:
        module = getattr(module, part)
        if type(module).__name__ in (backbone._no_split_modules or ()):
            break
    return module


class Load:
    """One call of from_pretrained(). `on_host` is the caller's deltas_on_host, if they gave one."""

    def __init__(self, on_host: bool | None) -> None:
        self.on_host = on_host
        self.files: list[str] = []
        self.device_map: dict[str, Any] = {}

    def set_aside(self, model: Any) -> None:
        config, self.blocks = model.config, Counter[nn.Module]()
        self.on_host = config.deltas_on_host if self.on_host is None else self.on_host
        for deltas in () if self.on_host else model.experts:
            for index, delta in deltas.items():
                self.blocks[block_of(model.backbone, config.tensor_names[int(index)])] += (
                    delta.nbytes
                )
        for block, nbytes in self.blocks.items():
            block.register_buffer(STAND_IN, torch.empty(nbytes, dtype=torch.uint8, device="meta"))
        self.modules = {
            name: model._modules.pop(name) for name in SET_ASIDE if name in model._modules
        }
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(rf"^(backbone\.)?{name}\." for name in self.modules),
        }

    def planned(self, files: list[str], load_config: Any) -> None:
        """The device map is final. It is changed in place, since transformers dispatches by it."""
        device_map = load_config.device_map
        self.mapped = not getattr(load_config, "disable_mmap", False)
        self.files, self.device_map = files, dict(device_map or {})
        self.trim_metadata(load_config.hf_quantizer)
        for block in self.blocks:
            delattr(block, STAND_IN)
        for name in self.device_map:
            if device_map and (name.partition(".")[0] in SET_ASIDE or name.endswith(STAND_IN)):
                del device_map[name]

    @staticmethod
    def trim_metadata(quantizer: Any) -> None:
        """torchao reads all of it for every layer, in time that grows with its square."""
        metadata = getattr(quantizer, "metadata", None) or {}
        if "tensor_names" in metadata:
            names = json.loads(metadata["tensor_names"])
            aside = {name for name in names if name.partition(".")[0] in SET_ASIDE}
            quantizer.metadata = {key: own for key, own in metadata.items() if key not in aside}
            quantizer.metadata["tensor_names"] = json.dumps([n for n in names if n not in aside])

    def device_of(self, key: str, config: Any) -> Any:
        """The router runs on the host, and the deltas of an offloaded layer wait there."""
        kind, _, index, *_ = (*key.split("."), None)
        if kind != "experts" or self.on_host:
            return "cpu"
        chosen = {name: own for name, own in self.device_map.items() if name}
        if (device := entry_for(key, chosen)) is None:
            device = entry_for(f"backbone.{config.tensor_names[int(index)]}", self.device_map)
        return "cpu" if device in (None, "disk") else device

    def restore(self, model: Any, loading_info: dict[str, Any]) -> None:
        """Put the experts and the router back with their tensors, and list what does not fit."""
        missing: dict[str, tuple[Any, str]] = {}
        unknown, mismatched = set(), set()
        for name, root in self.modules.items():
            model.add_module(name, root)
            for prefix, module in root.named_modules(prefix=name):
                missing |= {f"{prefix}.{own}": (module, own) for own in module._buffers}
        for file in self.files:
            for key, tensor in load_state_dict(file).items():
                if key not in missing:
                    unknown |= {key} if key.partition(".")[0] in self.modules else set()
                    continue
                module, name = missing.pop(key)
                if tensor.shape != (blank := module._buffers[name]).shape:
                    mismatched.add((key, tensor.shape, blank.shape))
                device = self.device_of(key, model.config)
                module._buffers[name] = tensor.to(device, blank.dtype, copy=not self.mapped)
        found = {"missing_keys": missing, "unexpected_keys": unknown, "mismatched_keys": mismatched}
        for kind, keys in found.items():
            loading_info[kind] = {*loading_info[kind], *keys}
        model.experts.on_host = self.on_host
        model.eval()


LOADING: ContextVar[Load | None] = ContextVar("mediator_load", default=None)


@contextmanager
def loading(on_host: bool | None) -> Iterator[Load]:
    token = LOADING.set(load := Load(on_host))
    try:
        yield load
    finally:
        LOADING.reset(token)
