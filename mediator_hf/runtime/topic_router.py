"""A model of format 2 keeps the router that it was saved with, until it is refitted."""

from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from .conversation_routing import ConversationRouter, Embed, Finding, directions
from .conversations import Conversation
from .topic_tracking import Reading, Rule, Topic, TopicTracker


class TopicRouter(ConversationRouter):
    """This router compares excerpts with each expert's topic, by fixed rules.

    The two `probes` detect a follow-up and an instruction. `centres` holds each topic's centroids
    in turn, and `discriminants` has a row for each topic.
    """

    kind = "topic"
    probes: Tensor
    centres: Tensor
    discriminants: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        rule = Rule(*(settings["rule"][constant.name] for constant in fields(Rule)))
        super().__init__(settings, hidden_size, rule.second_state, rule.whitening)
        self.rule = rule
        self.allocate(
            torch.int8,
            probes=(2, self.size),
            centres=(sum(len(topic["lengths"]) for topic in settings["topics"]), self.size),
            discriminants=(len(settings["topics"]), self.size),
        )

    @property
    def topics(self) -> list[Topic]:
        """The topics of the settings, each with its rows of the buffers."""
        saved = self.settings["topics"]
        centroids = self.centres.cpu().split([len(topic["lengths"]) for topic in saved])
        return [
            Topic(**topic, centroids=rows, discriminant=discriminant)
            for topic, rows, discriminant in zip(
                saved, centroids, self.discriminants.cpu(), strict=True
            )
        ]

    def follow(
        self, conversations: Sequence[Conversation], embed: Embed, wrapped: Collection[str]
    ) -> list[Finding]:
        topics = self.topics
        tracker = TopicTracker(
            rule=self.rule,
            topics=topics,
            anchors=directions(self.anchors),
            follow_ups=directions(self.follow_ups),
            probes=directions(self.probes),
            vectors_of=lambda texts: self.place(embed(texts)),
            words=self.words,
            boilerplate=self.settings["boilerplate"],
            wrapped=wrapped,
        )
        findings = []
        for belief, reading in tracker.follow(conversations):
            if reading is None:
                findings.append(Finding(belief))
            else:
                why = explanation(reading, [*topics, None][int(belief.argmax())])
                findings.append(Finding(belief, reading.text, reading.turn, why))
        return findings


def explanation(reading: Reading, winner: Topic | None) -> str:
    """Say why the `winner`, or no topic, was chosen."""
    name, is_close = reading.nearest.name, reading.score >= reading.floor
    figures = f"{reading.score:.2f} where {reading.floor:.2f} is needed"
    if winner is None and is_close:
        why = f"the system prompt or the other text read points away from {name}"
    elif winner is None:
        why = f"no expert is close; the nearest is {name}, with {figures}"
    elif is_close:
        why = f"it is like the prompts of {name}, with {figures}"
    elif winner.general:
        why = f"no other expert is close enough, and {name} is a general one"
    else:
        why = f"the system prompt or the other text read points to {name}"
    return f"{why}; the later turns follow it up" if reading.is_followed_up else why
