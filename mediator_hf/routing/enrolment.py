"""Teach a large router one more topic, without changing what it stores of any other.

A `Course` would fit every topic's second weights again, which takes minutes and rewrites them all.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mediator_hf.runtime.router_files import PAGE_TOPICS
from mediator_hf.runtime.topic_scores import Topic, applied_weights, expanded

from .regression import Course, Lesson, wanted_scores

# The newcomer is fitted against about this many stored directions, of the topics nearest to it.
NEAREST_ROWS = 1024
# It takes score from at most this many topics, and from none that would lose less than this.
MOST_RIVALS, LEAST_SHARE = 24, 0.02


def is_large(topics: Sequence[Topic]) -> bool:
    """Return whether these topics stay as they are when another joins or leaves them."""
    return len(topics) >= PAGE_TOPICS


def nearest_topics(topics: Sequence[Topic], vectors: Tensor) -> list[Topic]:
    """Return the topics that lie nearest to any of the unit `vectors`, up to NEAREST_ROWS rows."""
    nearest: list[Topic] = []
    rows = 0
    for topic in sorted(topics, key=lambda topic: -float((topic.directions @ vectors.T).max())):
        if rows >= NEAREST_ROWS:
            break
        nearest.append(topic)
        rows += len(topic.centroids) + len(topic.pinned)
    return nearest


class Enrolment:
    """An enrolment teaches the topic called `name` its lesson, if any, and its pinned texts."""

    def __init__(self, topics: Sequence[Topic], lessons: Mapping[str, Lesson], name: str) -> None:
        self.topics, self.place = topics, [topic.name for topic in topics].index(name)
        self.name, newcomer = name, topics[self.place]
        self.others = [topic for topic in topics if topic is not newcomer]
        vectors = torch.cat([newcomer.directions, *(each.vectors for each in lessons.values())])
        self.course = Course([*nearest_topics(self.others, vectors), newcomer], lessons)
        if lessons:
            self.course.edition = 1 + max(topic.edition for topic in self.others)

    def taught(self, held_out: Mapping[str, Collection[int]] | None = None) -> list[Topic]:
        """Return all the topics, once the newcomer has learnt all but its `held_out` prompts."""
        newcomer = self.course.taught(held_out)[-1]
        newcomer = replace(newcomer, rivals=self._rivals(newcomer))
        return [*self.others[: self.place], newcomer, *self.others[self.place :]]

    def _rivals(self, newcomer: Topic) -> dict[str, float]:
        """Return, by topic, the multiple of the newcomer's score that best cancels its own."""
        features = expanded(newcomer.directions)
        own = features @ newcomer.weights.sum(0)
        wanted = wanted_scores([*self.others, newcomer])[-1, :-1]
        shares = own @ (features @ applied_weights(self.others).T - wanted) / own.square().sum()
        largest = shares.abs().topk(min(MOST_RIVALS, len(shares)))
        places = sorted(largest.indices[largest.values >= LEAST_SHARE].tolist())
        return {self.others[at].name: round(float(shares[at]), 2) for at in places}
