"""A router that knows what it does not know: one Gaussian for each expert's prompts.

It stores statistics by expert and nothing fitted across them, so experts can come and go.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .router import Router
from .routes import top_k_blend

# A smaller share changes an answer too little to pay for running another expert.
SMALLEST_SHARE = 0.1
SOFTNESS = 0.05


def pooled_whitener(components: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whitens by the experts' mean covariance, which is a diagonal plus a low-rank part."""
    scale = variances.mean(0).rsqrt()
    spread = components.flatten(0, 1) * scale / len(components) ** 0.5
    _, strengths, directions = torch.linalg.svd(spread, full_matrices=False)
    return scale, directions, 1 - (1 + strengths**2).rsqrt()


def whiten(vectors: Tensor, whitener: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    scale, directions, shrinkage = whitener
    scaled = vectors * scale
    return scaled - (scaled @ directions.T * shrinkage) @ directions


class GaussianRouter(Router):
    kind = "gaussian"
    means: Tensor
    components: Tensor
    variances: Tensor
    limits: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        classes = len(settings["classes"])
        self.allocate(
            means=(classes, hidden_size),
            components=(classes, settings["rank"], hidden_size),
            variances=(classes, hidden_size),
            limits=(classes,),
        )
        self.forget()

    def forget(self) -> None:
        self.whitener: tuple[Tensor, Tensor, Tensor] | None = None

    def pool(self, states: Tensor) -> Tensor:
        return normalize(states[len(self.settings["lead"]) :].float(), dim=-1).mean(0)

    def distances(self, features: Tensor) -> Tensor:
        if self.whitener is None:
            self.whitener = pooled_whitener(self.components.cpu(), self.variances.cpu())
        offsets = features.cpu()[:, None] - self.means.cpu()
        return whiten(offsets, self.whitener).square().mean(-1)

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        distances = self.distances(features)
        nearest = distances.min(-1)
        known = ((self.limits.cpu()[nearest.indices] / nearest.values).log() / SOFTNESS).sigmoid()[
            :, None
        ]
        shares = self.spread(top_k_blend(-distances, top_k, temperature), fallback)
        weights = known * shares + (1 - known) * fallback
        weights = weights * (weights >= weights.amax(-1, keepdim=True) * SMALLEST_SHARE)
        weights = top_k_blend(weights.log(), top_k, 1.0)
        return weights, known * self.spread((-distances).softmax(-1), fallback) + (
            1 - known
        ) * fallback
