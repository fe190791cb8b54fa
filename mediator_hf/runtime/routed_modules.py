"""Makes a stock model's modules follow the active route.

Each routed module gets a subclass. An override on the instance would not survive loading, and
accelerate's offloading wraps `forward`, so inside it the weights are always present.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .configuration_mediator import MediatorConfig
from .route_context import ACTIVE, RouteContext

LINEAR_FORWARDS = (nn.Linear.forward, Conv1D.forward)


class Absent:
    """Hides an inherited class attribute from hasattr."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


def is_linear(module: nn.Module) -> bool:
    return type(module).forward in LINEAR_FORWARDS


def linear_forward(self: Any, x: Tensor) -> Tensor:
    context = ACTIVE.get()
    if context is None:
        return self.stock_forward(x)
    stored, bias, terms = context.plans.get(self) or context.plan_linear(self, x)
    stored = self._parameters["weight"] if stored is None else stored
    bias = self._parameters["bias"] if bias is None else bias
    weight = stored.T if self.transposed else stored
    if not terms:
        return linear(x, weight, bias)
    flat = x.reshape(-1, x.shape[-1])
    y = linear(flat, weight, bias)
    for term in terms:
        term(y, flat, stored)
    return y.view(*x.shape[:-1], -1)


class RoutedEmbedding(nn.Embedding):
    """Sits below a model's own subclass, whose scaling or offsets therefore still apply."""

    routed: dict[str, str]

    def forward(self, input: Tensor) -> Tensor:
        context = ACTIVE.get()
        if context is None:
            return super().forward(input)
        return context.embed(self.routed["weight"], self.weight, input)


def with_parameters(module: nn.Module, parameters: dict[str, Tensor]) -> Any:
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, _parameters={**module._parameters, **parameters})
    return twin


def group_by_group(
    module: Any, variants: Any, batch: int, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run the stock code once for each group of rows, on a twin that holds their parameters."""

    def take(value: Any, rows: list[int]) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.unflatten(0, (batch, -1))[rows].flatten(0, 1)

    def join(*pieces: Tensor) -> Tensor:
        order = torch.tensor([row for rows, _ in variants for row in rows]).argsort()
        return take(torch.cat(pieces), order.tolist())

    outputs = [
        with_parameters(module, parameters).stock_forward(
            *(take(value, rows) for value in args),
            **{name: take(value, rows) for name, value in kwargs.items()},
        )
        for rows, parameters in variants
    ]
    return join(*outputs) if isinstance(outputs[0], Tensor) else tuple(map(join, *outputs))


def stacked_vectors(module: Any, context: RouteContext, x: Tensor, expected: Any) -> Any:
    """Every row's own vectors side by side, if broadcasting them gives the `expected` output."""
    if len(x) != context.batch or any(getattr(module, name).ndim > 1 for name in module.routed):
        return None
    by_row = {row: own for rows, own in context.variants(module) for row in rows}
    stacked = {
        name: torch.stack([by_row[row].get(name, getattr(module, name)) for row in range(len(x))])
        for name in module.routed
    }
    stacked = {name: own.view(len(x), *[1] * (x.ndim - 2), -1) for name, own in stacked.items()}
    try:
        same = torch.equal(with_parameters(module, stacked).stock_forward(x), expected)
    except (RuntimeError, TypeError):
        return None
    return stacked if same else None


def general_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    context = ACTIVE.get()
    if context is None:
        return self.stock_forward(*args, **kwargs)
    if len(variants := context.variants(self)) == 1:
        return with_parameters(self, variants[0][1]).stock_forward(*args, **kwargs)
    if stacked := context.stacked.get(self):
        return with_parameters(self, stacked).stock_forward(*args)
    output = group_by_group(self, variants, context.batch, args, kwargs)
    # Most norms take one pass for a mixed batch. The first decoding step finds out which.
    untried = context.decoding and self not in context.stacked
    if untried and len(args) == 1 and not kwargs:
        context.stacked[self] = stacked_vectors(self, context, args[0], output)
    return output


@functools.cache
def routed_class(stock: Any) -> type:
    # A Hub kernel would replace our forward with one that knows nothing of deltas.
    members: dict[str, Any] = {"kernel_layer_name": Absent(), "__module__": stock.__module__}
    if issubclass(stock, nn.Embedding):
        bases = (RoutedEmbedding,) if stock is nn.Embedding else (stock, RoutedEmbedding)
        return type(stock.__name__, bases, members)
    members["forward"] = linear_forward if stock.forward in LINEAR_FORWARDS else general_forward
    members |= {"stock_forward": stock.forward, "transposed": issubclass(stock, Conv1D)}
    return type(stock.__name__, (stock,), members)


def note_shape(backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (context := ACTIVE.get()) is not None:
        inputs = args[0] if args else kwargs.get("input_ids")
        context.begin(*(kwargs["inputs_embeds"] if inputs is None else inputs).shape[:2])


def hide_unknown_tokens(backbone: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if (context := ACTIVE.get()) is not None and any(context.config.unknown_tokens):
        output.logits = output.logits.clone() if output.logits.requires_grad else output.logits
        context.hide_unknown_tokens(output.logits)


def install_routing(backbone: PreTrainedModel, config: MediatorConfig) -> None:
    indices = {
        name: str(index)
        for index, name in enumerate(config.tensor_names)
        if any(specs[index] for specs in config.deltas)
    }
    for alias, name in backbone.all_tied_weights_keys.items():
        if name in indices:
            indices[alias] = indices[name]
    for name, index in indices.items():
        owner, _, parameter = name.rpartition(".")
        module = backbone.get_submodule(owner)
        if "routed" not in vars(module):
            stock: type = type(module)
            module.__class__, module.routed = routed_class(stock), {}
        module.routed[parameter] = index
    backbone.register_forward_pre_hook(note_shape, with_kwargs=True)
    backbone.register_forward_hook(hide_unknown_tokens)
