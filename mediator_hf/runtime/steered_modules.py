"""Makes a stock model's modules follow the active steering.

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
from .steering import ACTIVE


class Absent:
    """Hides an inherited class attribute from hasattr."""

    def __get__(self, instance: Any, owner: type) -> Any:
        raise AttributeError


def is_linear(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def linear_forward(self: Any, x: Tensor) -> Tensor:
    steering, transposed = ACTIVE.get(), self.transposed
    if steering is None:
        return self.stock_forward(x)
    weight, bias, terms = steering.plans.get(self) or steering.plan_linear(self, x, transposed)
    stored = self._parameters
    weight = stored["weight"] if weight is None else weight
    bias = stored["bias"] if bias is None else bias
    if not terms:
        return linear(x, weight.T if transposed else weight, bias)
    flat = x.reshape(-1, x.shape[-1])
    y = linear(flat, weight.T if transposed else weight, bias)
    for term in terms:
        term(y, flat, weight)
    return y.view(*x.shape[:-1], -1)


class SteeredEmbedding(nn.Embedding):
    """Sits below a model's own subclass, whose scaling or offsets therefore still apply."""

    routed: dict[str, str]

    def forward(self, input: Tensor) -> Tensor:
        steering = ACTIVE.get()
        if steering is None:
            return super().forward(input)
        return steering.embed(self.routed["weight"], self.weight, input)


def with_parameters(module: nn.Module, parameters: dict[str, Tensor]) -> Any:
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, _parameters={**module._parameters, **parameters})
    return twin


def general_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the stock code once for each group of rows, on a twin that holds their parameters."""
    steering = ACTIVE.get()
    if steering is None:
        return self.stock_forward(*args, **kwargs)
    variants = steering.variants(self)
    if len(variants) == 1:
        return with_parameters(self, variants[0][1]).stock_forward(*args, **kwargs)

    def take(value: Any, rows: list[int]) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.unflatten(0, (steering.batch, -1))[rows].flatten(0, 1)

    def join(*pieces: Tensor) -> Tensor:
        order = torch.tensor([row for rows, _ in variants for row in rows]).argsort()
        return take(torch.cat(pieces), order.tolist())

    outputs = [
        with_parameters(self, parameters).stock_forward(
            *(take(value, rows) for value in args),
            **{name: take(value, rows) for name, value in kwargs.items()},
        )
        for rows, parameters in variants
    ]
    return join(*outputs) if isinstance(outputs[0], Tensor) else tuple(map(join, *outputs))


@functools.cache
def steered_class(stock: Any) -> type:
    # A Hub kernel would replace our forward with one that knows nothing of deltas.
    members: dict[str, Any] = {"kernel_layer_name": Absent(), "__module__": stock.__module__}
    if issubclass(stock, nn.Embedding):
        bases = (SteeredEmbedding,) if stock is nn.Embedding else (stock, SteeredEmbedding)
        return type(stock.__name__, bases, members)
    plain = stock.forward in (nn.Linear.forward, Conv1D.forward)
    members["forward"] = linear_forward if plain else general_forward
    members |= {"stock_forward": stock.forward, "transposed": issubclass(stock, Conv1D)}
    return type(stock.__name__, (stock,), members)


def note_shape(backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (steering := ACTIVE.get()) is not None:
        inputs = args[0] if args else kwargs.get("input_ids")
        steering.begin(*(kwargs["inputs_embeds"] if inputs is None else inputs).shape[:2])


def hide_unknown_tokens(backbone: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if (steering := ACTIVE.get()) is not None and any(steering.config.unknown_tokens):
        output.logits = output.logits.clone() if output.logits.requires_grad else output.logits
        steering.hide_unknown_tokens(output.logits)


def install_steering(backbone: PreTrainedModel, config: MediatorConfig) -> None:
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
            module.__class__, module.routed = steered_class(type(module)), {}
        module.routed[parameter] = index
    backbone.register_forward_pre_hook(note_shape, with_kwargs=True)
    backbone.register_forward_hook(hide_unknown_tokens)
