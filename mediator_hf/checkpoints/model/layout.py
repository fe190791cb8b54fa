"""Find where each parameter sits in a model, from its modules and not from lists of names."""

import inspect
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import nn
from torch.func import functional_call
from transformers import PreTrainedModel

from mediator_hf.runtime.routed_modules import is_linear
from mediator_hf.runtime.routers import decoder_layers

Part = Literal["attention", "mlp", "embeddings", "norms"]
# A norm has one weight a channel, so anything larger is not worth running.
LARGEST_NORM = 2**17


@dataclass(frozen=True)
class ParameterLayout:
    """This gives the part of the model and the decoder layer that each parameter is in.

    `parts` has every parameter, in the model's order. `layers` has the names in each decoder layer.
    """

    parts: dict[str, Part]
    layers: list[list[str]]

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        prefix, layers = decoder_layers(model)
        by_layer: list[list[str]] = [[] for _ in layers]
        parts: dict[str, Part] = {}
        for name, _ in model.named_parameters():
            path = name.split(".")[:-1]
            owners = [model.get_submodule(".".join(path[:i])) for i in range(len(path) + 1)]
            part: Part = "embeddings"
            if name.startswith(f"{prefix}."):
                depth = prefix.count(".") + 1
                by_layer[int(path[depth])].append(name)
                part = "attention" if any(map(_attends, owners[depth + 2 :])) else "mlp"
            parts[name] = "norms" if _normalises(owners[-1]) else part
        return cls(parts, by_layer)

    def mlp(self, layer: int) -> list[str]:
        return [name for name in self.layers[layer] if self.parts[name] == "mlp"]


def _attends(module: nn.Module) -> bool:
    """Return whether a module mixes tokens. Only such a one needs to know which to leave out."""
    return "attention_mask" in inspect.signature(module.forward).parameters


def _normalises(module: nn.Module) -> bool:
    """Return whether scaling a module's input leaves its output as it was.

    The module runs with weights of 1, so its real ones are not read.
    """
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    if is_linear(module) or any(shape.numel() > LARGEST_NORM for shape in shapes.values()):
        return False
    ones = {name: torch.ones(shape) for name, shape in shapes.items()}
    shape = max(shapes.values(), key=torch.Size.numel)
    x = 10 * torch.arange(2 * shape.numel()).cos().view(1, 2, *shape)
    try:
        small, large = (functional_call(module, ones, x * scale) for scale in (1, 8))
        return small.shape == x.shape and torch.allclose(small, large, atol=1e-2)
    except Exception:
        # Whatever cannot run on hidden states alone is no norm, and fails in its own way.
        return False
