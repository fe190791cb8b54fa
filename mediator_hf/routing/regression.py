"""Fit the topics' ridge regression, which scores 1 on a topic's own texts and 0 on the others'.

An edit adds to the weights that are there. The stored centroids stand in for the earlier prompts,
and are asked to keep the scores that they have, so no edit needs those prompts.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mediator_hf.runtime.conversation_routing import directions
from mediator_hf.runtime.topic_scores import Topic, expanded

from .clusters import as_int8, group_sums

MOST_CENTROIDS = 16
# This is the ridge of a prompt, of a centroid of several, and of a text that must be obeyed.
PROMPT_NOISE, CENTROID_NOISE, PINNED_NOISE = 0.15, 0.05, 0.02
# The row of an expert's name has this in place of a prompt's number.
NO_PROMPT = -1


class Lesson(NamedTuple):
    """A topic learns unit `vectors` [rows, size], each from the prompt of that number."""

    vectors: Tensor
    prompts: Tensor

    @property
    def first_vectors(self) -> Tensor:
        """The first vector of each prompt."""
        return self.vectors[self.prompts > self.prompts.roll(1).index_fill(0, torch.tensor(0), -1)]


class Ridge:
    """A ridge regression on `features` [rows, width], whose rows have this much `noise` each."""

    def __init__(self, features: Tensor, noise: Tensor) -> None:
        self.scales = noise.rsqrt()[:, None]
        self.features = features * self.scales
        # The smaller of the two forms is solved, so the time grows in proportion to many rows.
        is_wide = len(features) <= features.shape[1]
        self.gram = self.features @ self.features.T if is_wide else None

    def weights(self, targets: Tensor, used: Tensor | slice = slice(None)) -> Tensor:
        """Return the weights [outputs, width] that fit the `used` rows of the `targets`."""
        features, targets = self.features[used], (targets * self.scales)[used]
        if self.gram is None:
            return _solved(features.T @ features, features.T @ targets).T
        return _solved(self.gram[used][:, used], targets).T @ features


def _solved(gram: Tensor, targets: Tensor) -> Tensor:
    return torch.cholesky_solve(targets, torch.linalg.cholesky(gram + torch.eye(len(gram))))


class Course:
    """A course teaches some of the `topics` their `lessons`, in place of their earlier prompts."""

    def __init__(self, topics: Sequence[Topic], lessons: Mapping[str, Lesson]) -> None:
        self.topics, self.lessons = topics, lessons
        kept = torch.tensor([topic.name not in lessons for topic in topics])
        self.earlier = torch.stack([topic.weights[0] for topic in topics]) * kept[:, None]
        self.rows = [
            lessons.get(t.name) or Lesson(directions(t.centroids), torch.tensor(NO_PROMPT))
            for t in topics
        ]
        owners = _owners([row.vectors for row in self.rows])
        features, is_new = expanded(torch.cat([row.vectors for row in self.rows])), ~kept[owners]
        self.ridge = Ridge(features, torch.where(is_new, PROMPT_NOISE, CENTROID_NOISE))
        self.missed = (one_hot(owners, len(topics)) - features @ self.earlier.T) * is_new[:, None]

    def taught(self, held_out: Mapping[str, Collection[int]] | None = None) -> list[Topic]:
        """Return the topics as they are after learning all but the `held_out` prompts of each."""
        used = []
        for topic, row in zip(self.topics, self.rows, strict=True):
            numbers = torch.tensor(list((held_out or {}).get(topic.name, ())), dtype=torch.long)
            used.append(~torch.isin(row.prompts, numbers).expand(len(row.vectors)))
        weights = self.earlier + self.ridge.weights(self.missed, torch.cat(used))
        topics = []
        for topic, row, is_used, learnt in zip(self.topics, self.rows, used, weights, strict=True):
            if topic.name in self.lessons:
                vectors = row.vectors[is_used & (row.prompts != NO_PROMPT)]
                topic = replace(topic, centroids=as_int8(group_sums(vectors, MOST_CENTROIDS)))
            topics.append(replace(topic, weights=torch.stack([learnt, torch.zeros_like(learnt)])))
        return with_pinned_obeyed(topics)


def with_pinned_obeyed(topics: Sequence[Topic]) -> list[Topic]:
    """Fit each topic's second weights afresh, to what the first miss on the pinned texts."""
    learnt = torch.stack([topic.weights[0] for topic in topics])
    adjustments = torch.zeros_like(learnt)
    if len(owners := _owners([topic.pinned for topic in topics])):
        pinned = expanded(directions(torch.cat([topic.pinned for topic in topics])))
        centroids = expanded(directions(torch.cat([topic.centroids for topic in topics])))
        missed = one_hot(owners, len(topics)) - pinned @ learnt.T
        targets = torch.cat([missed, torch.zeros(len(centroids), len(topics))])
        noise = torch.tensor([PINNED_NOISE] * len(pinned) + [CENTROID_NOISE] * len(centroids))
        adjustments = Ridge(torch.cat([pinned, centroids]), noise).weights(targets)
    both = torch.stack([learnt, adjustments], dim=1)
    return [replace(topic, weights=weights) for topic, weights in zip(topics, both, strict=True)]


def _owners(rows_by_topic: Sequence[Tensor]) -> Tensor:
    counts = torch.tensor([len(rows) for rows in rows_by_topic])
    return torch.arange(len(counts)).repeat_interleave(counts)
