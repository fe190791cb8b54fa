"""The router of format 1 is a linear discriminant. It is still loaded, but no longer fitted."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .token_router import TokenRouter, top_k_blend

# Logits are this many times the way from one mean to another, so temperatures lie near 1.
SHARPNESS = 6.0
# A smaller share changes an answer too little to pay for running another expert.
SMALLEST_SHARE = 0.1
TINY = 1e-9


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    """Return the squared distance from each point to each of the others, as [points, others]."""
    return (points[:, None] - others).square().sum(-1)


def trimmed_blend(logits: Tensor, top_k: int, temperature: float) -> Tensor:
    """Blend the top K of the logits [rows, experts], and drop the shares that are too small."""
    weights = top_k_blend(logits, top_k, temperature)
    weights = weights * (weights >= weights.amax(-1, keepdim=True).clamp(max=SMALLEST_SHARE))
    return weights / weights.sum(-1, keepdim=True)


class GaussianRouter(TokenRouter):
    """The `whitener` maps prompts to points that scatter evenly about their expert's mean.

    A prompt falls back if it leans to the `background`, the mean of everyday prompts, by more than
    its expert's `tolerances` entry, or lies further out than the `radii` entry. `offsets` is the
    squared error of each mean, which would count against experts with few prompts.
    """

    kind = "gaussian"
    unbounded = ("tolerances", "radii")
    whitener: Tensor
    means: Tensor
    background: Tensor
    offsets: Tensor
    tolerances: Tensor
    radii: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        classes = len(self.experts)
        self.allocate(torch.bfloat16, whitener=(hidden_size, hidden_size))
        self.allocate(
            means=(classes, hidden_size),
            background=(1, hidden_size),
            offsets=(classes,),
            tolerances=(classes,),
            radii=(classes,),
        )

    def pool(self, states: Tensor) -> Tensor:
        # A few tokens have states that are many times larger than the rest, so all are normalised.
        return normalize(states[len(self.settings["lead"]) :].float(), dim=-1).mean(0)

    def decide(
        self, features: Tensor, names: list[str], fallback: str, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        points = features.to(self.means) @ self.whitener.float().T
        nearest = (squared_distances(points, self.means) - self.offsets).argmin(-1)
        leans = self._leans(points, nearest, self.means, self.offsets)
        leans = leans.scatter(1, nearest[:, None], 0.0)
        strangeness = self._strangeness(points, nearest, leans).cpu()
        logits, column = self.by_expert(leans.cpu(), names, -torch.inf), names.index(fallback)
        logits[:, column] = logits[:, column].maximum(strangeness)
        logits = SHARPNESS * logits
        return trimmed_blend(logits, top_k, temperature), logits.softmax(-1)

    def _leans(
        self, points: Tensor, nearest: Tensor, others: Tensor, offsets: Tensor | float
    ) -> Tensor:
        """Return how far each point lies towards each of the other means, as [points, others].

        A lean is -1 at the mean of the point's `nearest` class, 0 half way, and 1 at the other.
        """
        means = self.means[nearest]
        near = (points - means).square().sum(-1) - self.offsets[nearest]
        far = squared_distances(points, others) - offsets
        return (near[:, None] - far) / squared_distances(means, others).clamp(min=TINY)

    def _strangeness(self, points: Tensor, nearest: Tensor, leans: Tensor) -> Tensor:
        """Return a number for each point that is above 0 if the fallback should answer it."""
        # A mixed prompt lies between two means, so measure from the line that joins them.
        rival = leans.scatter(1, nearest[:, None], -torch.inf).max(-1)
        way = ((rival.values + 1) / 2).clamp(0, 0.5)[:, None]
        anchors = self.means[nearest].lerp(self.means[rival.indices], way)
        distances = (points - anchors).square().sum(-1)
        remoteness = (distances / self.radii[nearest].clamp(min=TINY)).log()
        everyday = self._leans(points, nearest, self.background, 0.0)[:, 0]
        return torch.maximum(everyday - self.tolerances[nearest], 2 * remoteness)
