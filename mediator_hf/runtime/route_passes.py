"""Runs a batch once for each of its routes, where one pass cannot give each row its own weights.

That is so when a route changes an irregular tensor: one that the stock code reads from outside its
module, or applies to rows that it has mixed or gathered. Every pass takes the whole batch, so
the layout of the inputs does not matter. Each row then keeps its own pass's results.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .errors import RouteError
from .kv_cache import CACHE_NAMES
from .route_context import ACTIVE, routed_by


def fields_of(value: Any) -> Any:
    """What may hold tensors inside a cache or an output, as a list or a dict."""
    if isinstance(value, list | dict):
        return value
    if isinstance(value, Tensor | nn.Module | PreTrainedConfig | type) or callable(value):
        return {}
    return getattr(value, "__dict__", {})


def keys_of(fields: Any) -> list[Any]:
    return list(fields if isinstance(fields, dict) else range(len(fields)))


def cloned(value: Any) -> Any:
    """deepcopy would refuse tensors that have gradients, and copy the config."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is tuple:
        return tuple(map(cloned, value))
    if not fields_of(value) and not isinstance(value, list | dict):
        return value
    fields = fields_of(twin := copy.copy(value))
    for key in keys_of(fields):
        fields[key] = cloned(fields[key])
    return twin


def with_rows(value: Any, other: Any, rows: Tensor) -> Any:
    """`value`, with `other`'s in the `rows` of each tensor. Containers are changed in place."""
    if isinstance(value, Tensor):
        if value.shape == other.shape and value.ndim and len(value) % len(rows) == 0:
            chosen = rows.to(value.device).repeat_interleave(len(value) // len(rows))
            return torch.where(chosen.view(-1, *[1] * (value.ndim - 1)), other, value)
        if value.ndim and not torch.equal(value, other):
            raise RouteError("This model mixes the rows of a batch. Give them all the same route.")
        return value
    if type(value) is tuple:
        return tuple(with_rows(own, theirs, rows) for own, theirs in zip(value, other, strict=True))
    fields, others = fields_of(value), fields_of(other)
    for key in keys_of(fields):
        fields[key] = with_rows(fields[key], others[key], rows)
    return value


def kept_tensors(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """A few models keep their recurrent state on their modules, and not in the cache."""
    return {
        (module, name): value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is Tensor
    }


def keep_tensors(model: nn.Module, states: dict[tuple[nn.Module, str], Tensor]) -> None:
    for (module, name), state in (dict.fromkeys(kept_tensors(model)) | states).items():
        vars(module)[name] = state


def call_by_route(self: Any, *args: Any, **kwargs: Any) -> Any:
    call, context = functools.partial(nn.Module.__call__, self), ACTIVE.get()
    if context is None or not context.passes:
        return call(*args, **kwargs)
    if context.packed:
        raise RouteError("In this model, sequences that share a row must have the same route.")
    inputs = args[0] if args else kwargs.get("input_ids")
    routes = context.row_routes(len(kwargs["inputs_embeds"] if inputs is None else inputs))
    given = {name: kwargs.pop(name) for name in CACHE_NAMES if name in kwargs}, kept_tensors(self)
    results = None
    for number, own in enumerate(context.passes):
        # The last pass fills the caller's cache, and the others' rows are then put into it.
        caches, states = given if own is context.passes[-1] else cloned(given)
        keep_tensors(self, states)
        with routed_by(own):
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
    """It overrides __call__, since generate() reads the signature of forward."""
    members = {"__call__": call_by_route, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)
