"""Carry an adapter that PEFT merges into the centre over to the tensors that experts store whole.

Every other delta is added to the centre, and so gains the adapter by itself.
"""

import functools
from typing import Any

import torch
from torch import nn

from .deltas import Delta, Whole
from .routed_modules import install_routing
from .wrappers import check_adapters, is_routed


class CheckedLayer:
    """This is mixed into PEFT's layers, so that a refused adapter cannot slip in by merging."""

    stock_class: Any
    # The tuple keeps torch from registering the model as a part of one of its layers.
    merged_model: tuple[Any]

    def check_model(self) -> None:
        (model,) = self.merged_model
        check_adapters(model)
        install_routing(model.backbone, model.sites)


class CheckedCopy(CheckedLayer):
    """This checks the layers that hold a trained copy of a module."""

    def unload_and_optionally_merge_module(self, merge: bool, *args: Any, **kwargs: Any) -> Any:
        if merge:
            self.check_model()
        return self.stock_class.unload_and_optionally_merge_module(self, merge, *args, **kwargs)


class MergedIntoExperts(CheckedLayer):
    """This follows the layers that add their adapters to a weight."""

    def merge(self: Any, *args: Any, **kwargs: Any) -> None:
        self.check_model()
        before, deltas = set(self.merged_adapters), deltas_under(self)
        self.stock_class.merge(self, *args, **kwargs)
        added = [name for name in self.merged_adapters if name not in before]
        shift_whole_tensors(self, deltas, added, 1)

    def unmerge(self: Any) -> None:
        names = list(self.merged_adapters)
        self.stock_class.unmerge(self)
        shift_whole_tensors(self, deltas_under(self), names, -1)


def deltas_under(layer: Any) -> list[Delta]:
    """Return the deltas of the weight that one of PEFT's layers wraps."""
    module, experts = layer.get_base_layer(), layer.merged_model[0].experts
    if not is_routed(module) or "weight" not in module.site.tensors:
        return []
    return experts.deltas_to_change(module.site.tensors["weight"])


@torch.no_grad()
def shift_whole_tensors(layer: Any, deltas: list[Delta], adapters: list[str], sign: int) -> None:
    """Add `sign` times the adapters of one of PEFT's layers to those `deltas` that are whole."""
    module = layer.get_base_layer()
    for delta in deltas:
        # The centre has changed, so a weight that was folded from it is out of date.
        delta.mark_changed()
        if not isinstance(delta, Whole):
            continue
        for adapter in adapters:
            change = layer.get_delta_weight(adapter).to(delta.tensor.device, torch.float32)
            # A quantiser turns a Conv1D into a linear layer, but its deltas stay as they were.
            change = change if module.is_conv1d == module.site.transposed else change.T
            delta.tensor = (delta.tensor + sign * change).to(delta.tensor.dtype)


@functools.cache
def watched_class(stock: type) -> type:
    mixins = {"merge": MergedIntoExperts, "unload_and_optionally_merge_module": CheckedCopy}
    bases = [mixin for method, mixin in mixins.items() if hasattr(stock, method)]
    attributes = {"stock_class": stock, "__module__": stock.__module__}
    return type(stock.__name__, (*bases, stock), attributes) if bases else stock


def watch_merges(model: nn.Module, module: nn.Module) -> None:
    """Watch `module` for merges, if it is a layer of PEFT's that has not been seen before."""
    stock: type = type(module)
    if stock.__module__.startswith("peft.") and not isinstance(module, CheckedLayer):
        vars(module)["merged_model"] = (model,)
        module.__class__ = watched_class(stock)
