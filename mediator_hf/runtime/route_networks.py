"""Four small networks make the router's decisions. They are trained once, and saved in each model.

None of them knows a subject. They read how a text stands to the experts' prompts, so they serve
any experts. Tensors shaped [..., topics + 1] have a last entry for no topic.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .request_finder import Request, RequestFinder

TOPIC_FEATURES, READING_FEATURES, TURN_FEATURES, BELIEF_FEATURES = 11, 7, 11, 7
# Logits are divided by this before a network reads them.
LOGIT_SCALE = 8.0


class Scorer(nn.Module):
    """A scorer is a linear function, plus a few bounded units that cannot extrapolate wildly."""

    def __init__(self, features: int, hidden: int = 12) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        self.bend = nn.Sequential(nn.Linear(features, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, features: Tensor) -> Tensor:
        # Some features are made in the caller's default dtype.
        features = features.float()
        return LOGIT_SCALE * (self.linear(features) + self.bend(3 * features))[..., 0]


class RouteNetworks(nn.Module):
    """The `finder` proposes readings of a turn, and the `judge` scores each against each topic.

    The `weigher` chooses among the readings, and the `gate` decides whether a turn changes topic.
    """

    def __init__(self, buckets: int, width: int, languages: int) -> None:
        super().__init__()
        self.finder = RequestFinder(buckets, width, languages)
        self.judge = Scorer(TOPIC_FEATURES)
        self.weigher = Scorer(READING_FEATURES)
        self.gate = Scorer(TURN_FEATURES + BELIEF_FEATURES)

    def unpack(self, codes: Tensor, steps: Tensor) -> "RouteNetworks":
        """Fill the weights from their int8 `codes`, in a row, and a step for each tensor."""
        weights = list(self.requires_grad_(False).parameters())
        parts = codes.cpu().split([weight.numel() for weight in weights])
        for weight, part, step in zip(weights, parts, steps.cpu(), strict=True):
            weight.copy_(part.view_as(weight) * step)
        return self.eval()

    def judged(self, features: Tensor) -> Tensor:
        """Turn features [..., topics, TOPIC_FEATURES] into logits [..., topics + 1]."""
        return pad(self.judge(features), (0, 1))

    def reading_weights(self, described: Tensor, logits: Tensor) -> Tensor:
        """Return a logit for each reading, from `reading_features` and its topics' `logits`."""
        in_scope = 1 - logits.softmax(-1)[..., -1:]
        strongest = (logits[..., :-1].amax(-1, keepdim=True) / LOGIT_SCALE).tanh()
        return self.weigher(torch.cat([described, in_scope, strongest], dim=-1))

    def changing(self, belief: Tensor, chances: Tensor, described: Tensor) -> Tensor:
        """Return the probability [..., 1] that a turn's own `chances` replace the `belief`."""
        odds = ((chances + 1e-6).log() - (chances[..., -1:] + 1e-6).log()) / LOGIT_SCALE
        features = (
            (belief * chances)[..., :-1].sum(-1),
            (belief * odds).sum(-1),
            odds[..., :-1].amax(-1),
            chances[..., :-1].amax(-1),
            chances[..., -1],
            belief[..., :-1].amax(-1),
            belief[..., -1],
        )
        logit = self.gate(torch.cat([described, torch.stack(features, dim=-1)], dim=-1))
        return logit.sigmoid()[..., None]


def reading_features(request: Request) -> Tensor:
    """Return what the finder knows of each reading, as [readings, 5]."""
    is_follow_up = float(request.kinds[1])
    return request.kinds.new_tensor([[*reading[1:], is_follow_up] for reading in request.readings])
