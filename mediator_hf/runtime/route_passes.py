"""Route the irregular tensors. Only a repository whose experts change one gets this file.

A tensor is irregular if the stock code reads it from outside its module, or applies it to rows that
it has mixed or gathered. Whoever reads it gets the route's, so a batch of several routes runs once
for each. Every pass takes the whole batch, and each row then keeps the results of its route's pass.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .errors import RouteError
from .kv_cache import CACHE_NAMES
from .route_context import ACTIVE, RouteContext, routed_by
from .routed_layers import is_plain
from .routed_modules import keep_tensors, kept_tensors


def routed_getattr(self: Any, name: str) -> Any:
    """Serve as an irregular module's __getattr__: whoever reads a parameter gets the route's."""
    value: Any = nn.Module.__getattr__(self, name)
    context, attributes = ACTIVE.get(), vars(self)
    if context is None or not context.uniform or "is_shallow_copy" in attributes:
        return value
    if name not in attributes["site"].tensors or value.is_meta:
        return value
    # A quantised layer reads its own parameters, and its deltas are added to the result.
    if not all(is_plain(each) for each in self._parameters.values() if each is not None):
        return value
    if (routed := context.plans.get((self, name))) is None:
        (blend,) = context.blends.values()
        routed = self.on_blend(context, name, blend)
        # A blended matrix is too large to keep, but a LazyWeight holds no copy.
        is_matrix = value.ndim == 2 or name in attributes["site"].large
        if not (is_matrix and isinstance(routed, Tensor)) and not context.offloaded:
            context.plans[self, name] = routed
    return routed


def holds_experts(module: nn.Module) -> bool:
    """Say if this is a mixture of experts that must be told to take its matrices one at a time."""
    stacked = any(parameter.ndim > 2 for parameter in module.parameters(recurse=False))
    # transformers wraps the forward of the layers that it can run as one grouped product.
    return stacked and hasattr(type(module).forward, "__wrapped__")


def fields_of(value: Any) -> Any:
    """Return the list or dict in which a cache or an output may hold tensors."""
    if isinstance(value, list | dict):
        return value
    if isinstance(value, Tensor | nn.Module | PreTrainedConfig | type) or callable(value):
        return {}
    return getattr(value, "__dict__", {})


def keys_of(fields: Any) -> list[Any]:
    return list(fields if isinstance(fields, dict) else range(len(fields)))


def cloned(value: Any) -> Any:
    """Copy a cache. deepcopy would refuse tensors that have gradients, and copy the config."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is tuple:
        return tuple(map(cloned, value))
    if not fields_of(value) and not isinstance(value, list | dict):
        return value
    fields = fields_of(clone := copy.copy(value))
    for key in keys_of(fields):
        fields[key] = cloned(fields[key])
    return clone


def with_rows(value: Any, other: Any, rows: Tensor) -> Any:
    """Return `value` with the `rows` (a mask) of each tensor taken from its match in `other`.

    Containers are changed in place.
    """
    if isinstance(value, Tensor):
        if value.shape == other.shape and value.ndim and len(value) % len(rows) == 0:
            chosen = rows.to(value.device).repeat_interleave(len(value) // len(rows))
            return torch.where(chosen.view(-1, *[1] * (value.ndim - 1)), other, value)
        if value.ndim and not torch.equal(value, other):
            raise RouteError("This model mixes the rows of a batch. Give them all the same route.")
        return value
    if type(value) is tuple:
        return tuple(with_rows(*pair, rows) for pair in zip(value, other, strict=True))
    fields, others = fields_of(value), fields_of(other)
    for key in keys_of(fields):
        fields[key] = with_rows(fields[key], others[key], rows)
    return value


def passes_of(context: RouteContext) -> list[RouteContext]:
    """Return a context for each distinct route, or none if one pass can serve them all."""
    if context.passes is None:
        irregular, names = set(context.config.irregular_tensors), context.config.tensor_names
        tensors = [str(index) for index, name in enumerate(names) if name in irregular]
        context.passes = []
        if any(context.deltas(tensor, context.chosen) for tensor in tensors):
            routes = (context.route.select([blend.row]) for blend in context.blends.values())
            context.passes = [context.on_route(route) for route in routes]
    return context.passes


def call_by_route(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Serve as the backbone's __call__, and run it once for each route if need be."""
    call, context = functools.partial(nn.Module.__call__, self), ACTIVE.get()
    if context is None or context.uniform or not (passes := passes_of(context)):
        return call(*args, **kwargs)
    if context.packed:
        raise RouteError("In this model, sequences that share a row must have the same route.")
    inputs = args[0] if args else kwargs.get("input_ids")
    routes = context.blends_of_rows(len(kwargs["inputs_embeds"] if inputs is None else inputs))
    given = {name: kwargs.pop(name) for name in CACHE_NAMES if name in kwargs}, kept_tensors(self)
    results = None
    for number, one_route in enumerate(passes):
        # The last pass fills the caller's cache, and the others' rows are then put into it.
        caches, states = given if one_route is passes[-1] else cloned(given)
        keep_tensors(self, states)
        with routed_by(one_route):
            output = call(*args, **kwargs, **caches)
        # Not every model returns its cache.
        found = kept_tensors(self), output, caches
        results = found if results is None else with_rows(found, results, routes < number)
    keep_tensors(self, found[0])
    if (labels := kwargs.get("labels")) is not None:
        extras = {k: kwargs[k] for k in ("num_items_in_batch", "shift_labels") if k in kwargs}
        output.loss = self.loss_function(output.logits, labels, output.logits.shape[-1], **extras)
    return output


@functools.cache
def passing_class(stock: type) -> type:
    """Return a subclass that overrides __call__, since generate() reads forward's signature."""
    attributes = {"__call__": call_by_route, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), attributes)


def install_passes(backbone: nn.Module) -> None:
    if type(backbone).__call__ is not call_by_route:
        stock: type = type(backbone)
        backbone.__class__ = passing_class(stock)
