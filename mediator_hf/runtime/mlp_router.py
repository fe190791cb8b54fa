"""The published router is a two-layer classifier of the centre's mean hidden state."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .routes import row_weights
from .token_router import TokenRouter, top_k_blend


class MlpRouter(TokenRouter):
    """Its settings add the hidden layer's `width`, and the `confidence` that a class must reach."""

    kind = "mlp"
    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        width, classes = settings["width"], len(self.experts)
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
        self, features: Tensor, names: list[str], fallback: str, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden = linear(features.to(self.hidden_bias), self.hidden_weight, self.hidden_bias).relu()
        logits = linear(hidden, self.output_weight, self.output_bias).cpu()
        probabilities = self.by_expert(logits.softmax(-1), names)
        weights = self.by_expert(top_k_blend(logits, top_k, temperature), names)
        unsure = probabilities.amax(-1, keepdim=True) < self.confidence
        fallback_alone = weights.new_tensor(row_weights(fallback, names))
        return torch.where(unsure, fallback_alone, weights), probabilities
