"""A router that knows what it does not know: Gaussians with one covariance, and a background.

Each expert has only its own row of statistics, so experts can be added and removed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .router import Router
from .routes import top_k_blend

# Logits are this many times the way from one mean to another, so temperatures lie near 1.
SHARPNESS = 6.0
# A smaller share changes an answer too little to pay for running another expert.
SMALLEST_SHARE = 0.1
TINY = 1e-9


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    return (points[:, None] - others).square().sum(-1)


def trimmed_blend(logits: Tensor, top_k: int, temperature: float) -> Tensor:
    weights = top_k_blend(logits, top_k, temperature)
    weights = weights * (weights >= weights.amax(-1, keepdim=True).clamp(max=SMALLEST_SHARE))
    return weights / weights.sum(-1, keepdim=True)


class GaussianRouter(Router):
    """`whitener` maps features to points in which prompts scatter evenly about their expert's mean.

    A prompt falls back if it leans to the `background`, the mean of everyday prompts, by more than
    its expert's `tolerances` entry, or lies further out than the `radii` entry. `offsets` is the
    squared error of each mean, which would count against experts with few prompts.
    """

    kind = "gaussian"
    whitener: Tensor
    means: Tensor
    background: Tensor
    offsets: Tensor
    tolerances: Tensor
    radii: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        classes = len(settings["classes"])
        self.register_buffer(
            "whitener", torch.zeros(hidden_size, hidden_size, dtype=torch.bfloat16)
        )
        self.allocate(
            means=(classes, hidden_size),
            background=(1, hidden_size),
            offsets=(classes,),
            tolerances=(classes,),
            radii=(classes,),
        )

    def pool(self, states: Tensor) -> Tensor:
        # Normalised, since a few tokens have states that are many times larger than the rest.
        return normalize(states[len(self.settings["lead"]) :].float(), dim=-1).mean(0)

    def whiten(self, features: Tensor) -> Tensor:
        return features.to(self.means) @ self.whitener.float().T

    def leans(self, points: Tensor, own: Tensor, others: Tensor, offsets: Tensor | float) -> Tensor:
        """For each of `others`: -1 at the mean of class `own`, 0 half way, and 1 at the other."""
        near = (points - self.means[own]).square().sum(-1) - self.offsets[own]
        far = squared_distances(points, others) - offsets
        return (near[:, None] - far) / squared_distances(self.means[own], others).clamp(min=TINY)

    def class_logits(self, points: Tensor, fallback: Tensor) -> Tensor:
        """[batch, experts], zero for the nearest expert."""
        nearest = (squared_distances(points, self.means) - self.offsets).argmin(-1, keepdim=True)
        own = nearest[:, 0]
        leans = self.leans(points, own, self.means, self.offsets).scatter(1, nearest, 0.0)
        # A mixed prompt lies between two means, so measure from the line that joins them.
        rival = leans.scatter(1, nearest, -torch.inf).max(-1)
        way = ((rival.values + 1) / 2).clamp(0, 0.5)[:, None]
        anchors = self.means[own].lerp(self.means[rival.indices], way)
        remoteness = ((points - anchors).square().sum(-1) / self.radii[own].clamp(min=TINY)).log()
        everyday = self.leans(points, own, self.background, 0.0)[:, 0] - self.tolerances[own]
        strangeness = torch.maximum(everyday, 2 * remoteness).cpu()
        logits = self.spread(leans.cpu(), fallback, -torch.inf)
        return SHARPNESS * torch.where(fallback > 0, logits.maximum(strangeness[:, None]), logits)

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logits = self.class_logits(self.whiten(features), fallback)
        return trimmed_blend(logits, top_k, temperature), logits.softmax(-1)
