"""Fit the topics' ridge regression, which scores 1 on a topic's own texts and 0 on the others'.

A topic's first weights are fitted once, on its prompts, against the other topics' prompts or else
their stored centroids. Its second weights take in what came later. So no edit needs the earlier
prompts, and removing an expert that was added restores the router.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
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
ROWS_AT_ONCE = 2048


class Lesson(NamedTuple):
    """A topic learns unit `vectors` [rows, size], each from the prompt of that number."""

    vectors: Tensor
    prompts: Tensor


class Ridge:
    """A ridge regression on the features of `vectors` [rows, size], each with that much `noise`.

    The smaller of its two forms is solved. With more rows than features, only a few rows' features
    are in memory at once, and the time grows in proportion to the rows.
    """

    def __init__(
        self, vectors: Tensor, noise: Tensor, features_of: Callable[[Tensor], Tensor] = expanded
    ) -> None:
        self.vectors, self.features_of = vectors, features_of
        self.scales, self.numbers = noise.rsqrt()[:, None], torch.arange(len(vectors))
        width = features_of(vectors[:1]).shape[1]
        self.features = self._scaled(self.numbers) if len(vectors) <= width else None
        if self.features is not None:
            self.gram = self.features @ self.features.T
        else:
            self.gram = self._with_rows(torch.zeros(width, width), self.numbers, sign=1)

    def _scaled(self, rows: Tensor) -> Tensor:
        return self.features_of(self.vectors[rows]) * self.scales[rows]

    def _with_rows(self, gram: Tensor, rows: Tensor, sign: int) -> Tensor:
        for features in map(self._scaled, rows.split(ROWS_AT_ONCE)):
            gram.addmm_(features.T, features, alpha=sign)
        return gram

    def weights(self, targets: Callable[[Tensor], Tensor], used: Tensor | None = None) -> Tensor:
        """Return the weights [outputs, width] that fit the rows which `used` marks, or all.

        `targets` maps the numbers of some rows to what they should score, as [rows, outputs].
        """
        used = torch.ones_like(self.numbers, dtype=torch.bool) if used is None else used
        rows = self.numbers[used]
        if self.features is not None:
            scaled = targets(rows) * self.scales[rows]
            return _solved(self.gram[used][:, used], scaled).T @ self.features[used]
        parts = rows.split(ROWS_AT_ONCE)
        products = (self._scaled(part).T @ (targets(part) * self.scales[part]) for part in parts)
        gram = self._with_rows(self.gram.clone(), self.numbers[~used], sign=-1)
        return _solved(gram, reduce(torch.add, products)).T


def _solved(gram: Tensor, targets: Tensor) -> Tensor:
    """Return the solution for the identity plus `gram`, which is changed."""
    gram.diagonal().add_(1)
    return torch.cholesky_solve(targets, torch.linalg.cholesky(gram))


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
        vectors = torch.cat([row.vectors for row in self.rows])
        self.ridge = Ridge(vectors, torch.where(is_new, PROMPT_NOISE, CENTROID_NOISE))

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
        wanted = wanted_scores(topics)
        weights = self.ridge.weights(lambda rows: wanted[self.owners[rows]], torch.cat(used))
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
    to keep the scores that they have. That also does the work of any `rivals`, which are dropped.
    """
    learnt = torch.stack([topic.weights[0] for topic in topics])
    adjustments = torch.zeros_like(learnt)
    pinners, owners = (
        row_owners([t.pinned for t in topics]),
        row_owners([t.centroids for t in topics]),
    )
    editions = torch.tensor([topic.edition for topic in topics])
    if len(pinners) or (len(owners) and editions[owners].max() > editions.min()):
        stored = [topic.pinned for topic in topics] + [topic.centroids for topic in topics]
        vectors, whose = directions(torch.cat(stored)), torch.cat([pinners, owners])
        is_pinned = torch.arange(len(whose)) < len(pinners)
        # The weights are taken as they will be stored, so that a later edit fits the same again.
        first, wanted = torch.mul(*codes_and_steps(learnt)), wanted_scores(topics)

        def missed(rows: Tensor) -> Tensor:
            scores, its = expanded(vectors[rows]) @ first.T, whose[rows]
            of_centroids = (wanted[its] - scores) * (editions[its, None] > editions)
            return torch.where(
                is_pinned[rows, None], one_hot(its, len(topics)) - scores, of_centroids
            )

        noise = torch.where(is_pinned, PINNED_NOISE, CENTROID_NOISE)
        adjustments = Ridge(vectors, noise).weights(missed)
    both = zip(topics, torch.stack([learnt, adjustments], dim=1), strict=True)
    return [replace(topic, weights=weights, rivals={}) for topic, weights in both]


def codes_and_steps(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes [..., features] and steps [..., 1], whose products are the `weights`.

    A step has so few bits that those products are exact, and give the same codes and steps again.
    """
    steps = (weights.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return (weights / steps.clamp(min=1e-30)).round().to(torch.int8), steps
