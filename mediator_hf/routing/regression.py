"""Fit the topics' ridge regression, which scores 1 on a topic's own texts and 0 on the others'.

A topic's first weights are fitted once, on its prompts, against the other topics' prompts or else
their stored centroids. Its second weights take in what came later. So no edit needs the earlier
prompts, and removing an expert that was added restores the router.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mediator_hf.runtime.conversation_routing import directions
from mediator_hf.runtime.topic_scores import Topic, expanded, row_owners

from .clusters import as_int8, group_sums
from .overlap import ALIKE

MOST_CENTROIDS = 16
# This is the ridge of a prompt, of a centroid of several, and of a text that must be obeyed.
PROMPT_NOISE, CENTROID_NOISE, PINNED_NOISE = 0.15, 0.05, 0.02
# The row of an expert's name has this in place of a prompt's number.
NO_PROMPT = -1


class Lesson(NamedTuple):
    """A topic learns unit `vectors` [rows, size], each from the prompt of that number."""

    vectors: Tensor
    prompts: Tensor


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
        kept = [t.edition for t in topics if t.name not in lessons and len(t.centroids)]
        self.edition = 1 + max(kept, default=-1)
        self.rows = [
            lessons.get(t.name) or Lesson(directions(t.centroids), torch.tensor(NO_PROMPT))
            for t in topics
        ]
        self.owners = row_owners([row.vectors for row in self.rows])
        is_new = torch.tensor([topic.name in lessons for topic in topics])[self.owners]
        features = expanded(torch.cat([row.vectors for row in self.rows]))
        self.ridge = Ridge(features, torch.where(is_new, PROMPT_NOISE, CENTROID_NOISE))

    def taught(self, held_out: Mapping[str, Collection[int]] | None = None) -> list[Topic]:
        """Return the topics as they are after learning all but the `held_out` prompts of each."""
        used, topics = [], []
        for topic, row in zip(self.topics, self.rows, strict=True):
            numbers = torch.tensor(list((held_out or {}).get(topic.name, ())), dtype=torch.long)
            used.append(~torch.isin(row.prompts, numbers).expand(len(row.vectors)))
            if topic.name in self.lessons:
                vectors = row.vectors[used[-1] & (row.prompts != NO_PROMPT)]
                centroids = as_int8(group_sums(vectors, MOST_CENTROIDS))
                topic = replace(topic, centroids=centroids, edition=self.edition)
            topics.append(topic)
        weights = self.ridge.weights(wanted_scores(topics)[self.owners], torch.cat(used))
        return with_pinned_obeyed(
            [
                replace(topic, weights=learnt[None]) if topic.name in self.lessons else topic
                for topic, learnt in zip(topics, weights, strict=True)
            ]
        )


def wanted_scores(topics: Sequence[Topic]) -> Tensor:
    """Return the score that each topic's prompts should get from each topic, as [topics, topics].

    If two have the same subject, and only one has a system prompt, both score 1 on both. Otherwise
    the one with more prompts would win by a margin that the system prompt cannot make up.
    """
    middles = normalize(torch.stack([directions(topic.centroids).sum(0) for topic in topics]))
    has_system = torch.tensor([topic.system_signature is not None for topic in topics])
    share_a_subject = (middles @ middles.T >= ALIKE) & (has_system != has_system[:, None])
    return torch.eye(len(topics)) + share_a_subject


def with_pinned_obeyed(topics: Sequence[Topic]) -> list[Topic]:
    """Fit each topic's second weights afresh, to the texts that its first were not fitted on.

    Those are the pinned texts, and the centroids of later editions. The other centroids are asked
    to keep the scores that they have.
    """
    learnt = torch.stack([topic.weights[0] for topic in topics])
    adjustments = torch.zeros_like(learnt)
    pinners, owners = (
        row_owners([t.pinned for t in topics]),
        row_owners([t.centroids for t in topics]),
    )
    editions = torch.tensor([topic.edition for topic in topics])
    is_later = editions[owners, None] > editions
    if len(pinners) or is_later.any():
        pinned = expanded(directions(torch.cat([topic.pinned for topic in topics])))
        centroids = expanded(directions(torch.cat([topic.centroids for topic in topics])))
        # The weights are taken as they will be stored, so that a later edit fits the same again.
        stored = torch.mul(*codes_and_steps(learnt))
        missed = (
            one_hot(pinners, len(topics)) - pinned @ stored.T,
            (wanted_scores(topics)[owners] - centroids @ stored.T) * is_later,
        )
        noise = torch.tensor([PINNED_NOISE] * len(pinned) + [CENTROID_NOISE] * len(centroids))
        adjustments = Ridge(torch.cat([pinned, centroids]), noise).weights(torch.cat(missed))
    both = torch.stack([learnt, adjustments], dim=1)
    return [replace(topic, weights=weights) for topic, weights in zip(topics, both, strict=True)]


def codes_and_steps(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes [..., features] and steps [..., 1], whose products are the `weights`.

    A step has so few bits that those products are exact, and give the same codes and steps again.
    """
    steps = (weights.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return (weights / steps.clamp(min=1e-30)).round().to(torch.int8), steps
