"""The published router: a two-layer head on mean-pooled hidden states."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .router import Router
from .routes import top_k_blend


class MlpRouter(Router):
    """Its settings add the head's `width`, and the `confidence` under which it falls back."""

    kind = "mlp"
    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        width, classes = settings["width"], len(settings["classes"])
        self.confidence = float(settings["confidence"])
        self.allocate(
            hidden_weight=(width, hidden_size),
            hidden_bias=(width,),
            output_weight=(classes, width),
            output_bias=(classes,),
        )

    def pool(self, states: Tensor) -> Tensor:
        return states.float().mean(0)

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden = linear(features.to(self.hidden_bias), self.hidden_weight, self.hidden_bias).relu()
        logits = linear(hidden, self.output_weight, self.output_bias).cpu()
        probabilities = self.spread(logits.softmax(-1), fallback)
        weights = self.spread(top_k_blend(logits, top_k, temperature), fallback)
        unsure = probabilities.amax(-1, keepdim=True) < self.confidence
        return torch.where(unsure, fallback, weights), probabilities
