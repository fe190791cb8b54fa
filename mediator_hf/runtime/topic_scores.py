"""Measure how embedded texts stand to each expert's prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .client_signals import Profile
from .conversation_routing import directions
from .wording import BASE_NAME

# Products of this many pairs for each dimension stand in for a quadratic kernel, of this weight.
PRODUCTS, QUADRATIC_SHARE = 8, 0.5
# A text is moved this far towards its nearest anchors, which this temperature picks.
SMOOTHING, ANCHOR_TEMPERATURE = 0.6, 0.03
# A correction has no hold on a text below this cosine, and full hold this far from there to 1.
LIKE_A_CORRECTION, FULL_HOLD = 0.45, 0.6


@dataclass(frozen=True, kw_only=True)
class Topic(Profile):
    """A topic is one expert's part of the router.

    Attributes:
        centroids: int8 directions [count, size], each the mean of several of its prompts.
        pinned: The int8 directions of its description, if it has one, and then of its corrections.
        weights: The two rows [2, features] of its regression, whose sum is applied. The first was
            learnt from prompts. The second is fitted afresh at every edit, to all `pinned` texts
            and to the centroids of later editions.
        edition: A number that is higher for a topic whose prompts were learnt by a later edit.
        languages: The share of its prompts in each of the finder's languages.
        rivals: By name, the topics that lose some multiple of this one's score. A topic that joins
            a large router has these, in place of a change to the others' second weights.
    """

    centroids: Tensor
    pinned: Tensor
    weights: Tensor
    edition: int = 0
    languages: list[float] = field(default_factory=list)
    rivals: dict[str, float] = field(default_factory=dict)

    @property
    def corrections(self) -> Tensor:
        return self.pinned[self.description is not None :]

    @property
    def directions(self) -> Tensor:
        """The centroids and the pinned texts as unit vectors."""
        return directions(torch.cat([self.centroids, self.pinned]))


def expanded(vectors: Tensor) -> Tensor:
    """Return the unit features [texts, (1 + PRODUCTS) * size] of the regression.

    With products among them, a linear model can give an expert several unrelated subjects, as a
    kernel would, without keeping any prompt's own vector.
    """
    shifts = range(1, PRODUCTS + 1)
    products = normalize(torch.cat([vectors * vectors.roll(shift, 1) for shift in shifts], dim=1))
    shares = math.sqrt(1 - QUADRATIC_SHARE), math.sqrt(QUADRATIC_SHARE)
    return torch.cat([shares[0] * vectors, shares[1] * products], dim=1)


def applied_weights(topics: Sequence[Topic]) -> Tensor:
    """Return the weights [topics, features] that give the topics' scores."""
    weights = torch.stack([topic.weights.sum(0) for topic in topics])
    places = {topic.name: place for place, topic in enumerate(topics)}
    for topic in (topic for topic in topics if topic.rivals):
        rows, shares = [places[name] for name in topic.rivals], [*topic.rivals.values()]
        weights[rows] -= weights.new_tensor(shares)[:, None] * topic.weights.sum(0)
    return weights


def nearest_two(vectors: Tensor, others: Tensor) -> Tensor:
    """Return each vector's mean cosine with its two nearest `others`."""
    return (vectors @ others.T).topk(2).values.mean(1)


def row_owners(rows_by_topic: Sequence[Tensor]) -> Tensor:
    """Return the number of the topic that each row belongs to, once they are concatenated."""
    counts = torch.tensor([len(rows) for rows in rows_by_topic])
    return torch.arange(len(counts)).repeat_interleave(counts)


class TopicScorer:
    """A scorer describes unit vectors to the judge. The `anchors` are those of public prompts."""

    def __init__(self, topics: Sequence[Topic], anchors: Tensor, languages: int) -> None:
        self.topics, self.anchors = topics, anchors
        self.weights = applied_weights(topics)
        stored = [topic.directions for topic in topics]
        self.owners, self.stored = row_owners(stored), torch.cat(stored)
        self.points = self.smoothed(self.stored)
        places = (torch.arange(count, 0, -1) for count in map(len, stored))
        self.is_correction = torch.cat(
            [from_end <= len(t.corrections) for from_end, t in zip(places, topics, strict=True)]
        )
        # A correction is an exception, so it has no say in where most of a topic lies.
        usual = [slice(len(topic.centroids) or None) for topic in topics]
        points = zip(self.points.split([*map(len, stored)]), usual, strict=True)
        self.middles = normalize(torch.stack([rows[part].mean(0) for rows, part in points]))
        means = (rows[part].mean(0) for rows, part in zip(stored, usual, strict=True))
        self.tightness = torch.stack([mean.norm() for mean in means])
        self.experts = max(1, sum(topic.name != BASE_NAME for topic in topics))
        # A language marks an expert only as far as the others lack it. English, the first, is the
        # language of the public prompts, so it marks nobody.
        spoken = anchors.new_tensor([t.languages or [0.0] * languages for t in topics])[:, 1:]
        prompted = sum(bool(topic.languages) for topic in topics)
        others = (spoken.sum(0) - spoken) / (prompted - 1) if prompted > 1 else spoken
        self.marks = (spoken - others).relu()

    def smoothed(self, vectors: Tensor) -> Tensor:
        """Move unit vectors towards their nearest anchors, which brings rewordings together."""
        nearest = (vectors @ self.anchors.T / ANCHOR_TEMPERATURE).softmax(1)
        return normalize(vectors + SMOOTHING * nearest @ self.anchors)

    def holds(self, vectors: Tensor) -> Tensor:
        """Return how firmly a correction holds each text to each topic, as [texts, topics].

        Only the nearest correction counts, as far as it is nearer than all that other topics know.
        """
        holds = vectors.new_zeros(len(vectors), len(self.topics))
        if self.is_correction.any():
            cosines = vectors @ self.stored.T
            cosine, nearest = cosines.masked_fill(~self.is_correction, -1).max(1, keepdim=True)
            rival = cosines.masked_fill(self.owners == self.owners[nearest], -1).amax(1, True)
            floor = rival.clamp(LIKE_A_CORRECTION, 0.99)
            hold = ((cosine - floor) / (1 - floor) / FULL_HOLD).clamp(0, 1)
            holds.scatter_(1, self.owners[nearest], hold)
        return holds

    def features(self, vectors: Tensor, languages: Tensor) -> Tensor:
        """Describe texts, with the chances of their `languages`, as [texts, topics, features]."""
        scores, smoothed = expanded(vectors) @ self.weights.T, self.smoothed(vectors)
        owners = self.owners.expand(len(vectors), -1)
        nearest = torch.full_like(scores, -1).scatter_reduce(
            1, owners, smoothed @ self.points.T, "amax"
        )
        features = (
            scores,
            nearest,
            scores.amax(1, keepdim=True),
            scores.sum(1, keepdim=True),
            smoothed @ self.middles.T,
            nearest_two(vectors, self.anchors)[:, None],
            self.tightness,
            scores.new_tensor(math.log(self.experts) / 4),
            languages[:, 1:] @ self.marks.T,
            self.marks.sum(1),
            1 - languages[:, :1],
        )
        return torch.stack(torch.broadcast_tensors(*features), dim=-1)
