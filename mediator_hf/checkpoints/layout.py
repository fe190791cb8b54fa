"""Where each parameter sits in a model, read from its modules rather than from lists of names."""

from dataclasses import dataclass
from typing import Literal, Self

from torch import nn
from transformers import PreTrainedModel

from mediator_hf.runtime.routers import decoder_layers

Part = Literal["attention", "mlp", "embeddings", "norms"]


@dataclass(frozen=True)
class ParameterLayout:
    """`parts` has every parameter in model order; `layers` the names in each decoder layer."""

    parts: dict[str, Part]
    layers: list[list[str]]

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        prefix, layers = decoder_layers(model)
        by_layer: list[list[str]] = [[] for _ in layers]
        parts: dict[str, Part] = {}
        for name, _ in model.named_parameters():
            path = name.split(".")[:-1]
            owners = [model.get_submodule(".".join(path[: i + 1])) for i in range(len(path))]
            in_layer = name.startswith(f"{prefix}.")
            if in_layer:
                by_layer[int(path[prefix.count(".") + 1])].append(name)
            parts[name] = _part(owners, in_layer)
        return cls(parts, by_layer)

    def mlp(self, layer: int) -> list[str]:
        return [name for name in self.layers[layer] if self.parts[name] == "mlp"]


def _part(owners: list[nn.Module], in_layer: bool) -> Part:
    classes = [type(owner).__name__ for owner in owners]
    if classes and "Norm" in classes[-1]:
        return "norms"
    if not in_layer:
        return "embeddings"
    return "attention" if any("Attention" in name for name in classes) else "mlp"
