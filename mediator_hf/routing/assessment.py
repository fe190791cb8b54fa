"""Measures a topic router on prompts that it was not fitted on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.repository.router_report import SystemReliance
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.topic_router import Topic
from mediator_hf.runtime.topic_tracking import TopicTracker

from .clusters import GROUP
from .public_text import public_prompts
from .topics import TopicFitter, own_system

FOLDS = 5
MOST_SCORED = 300
TRIED_EXAMPLES, EXAMPLE_MARGIN = 20, 0.1
# The share of an expert's held-out prompts that lie under its usual margin.
UNUSUAL_SHARE = 0.05
# Keeps a margin finite when the fallback's probability underflows.
LARGEST_MARGIN = 30.0


class HeldOut(NamedTuple):
    """Where an expert's prompts went, and by how many logits nearly all beat the fallback."""

    counts: dict[str, int]
    usual_margin: float


@dataclass
class Assessor:
    """`names` are the members, and `fallback` is the one that takes prompts with no topic.

    Public prompts are asked as chat messages, if there is a `chat_template`.
    """

    fitter: TopicFitter
    words: Mapping[str, int]
    names: list[str]
    fallback: str
    chat_template: str | None
    wrapped: list[str]

    def asked(self, text: str, system: str = "") -> Conversation:
        return Conversation((("user", text.strip()),), system, template=self.chat_template)

    def tracker(self, topics: Sequence[Topic]) -> TopicTracker:
        return TopicTracker(self.fitter.router, topics, self.fitter.embed, self.words, self.wrapped)

    def chances(self, conversations: Sequence[Conversation], topics: Sequence[Topic]) -> Tensor:
        """[conversations, members]"""
        router, beliefs = self.fitter.router, self.tracker(topics).follow_all(conversations)
        fallback = self.names.index(self.fallback)
        return torch.stack([router.by_member(own, len(self.names), fallback) for own, _ in beliefs])

    def leaders(self, chances: Tensor) -> list[str]:
        return [self.names[index] for index in chances.argmax(1).tolist()]

    def counted(self, chances: Tensor) -> dict[str, int]:
        return dict.fromkeys(self.names, 0) | Counter(self.leaders(chances))

    def held_out(
        self, name: str, conversations: Sequence[Conversation], bare: bool = False
    ) -> HeldOut:
        """Where a topic's prompts go when it is fitted without them, if it can spare any.

        They are asked without their system prompts and wrappers if `bare`.
        """
        fitter, topics = self.fitter, self.fitter.router.topics
        [description] = (own.description for own in topics if own.name == name)
        distinct = fitter.distinct(conversations)
        if len(distinct) <= GROUP:
            return HeldOut({}, 0.0)
        order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0)).tolist()
        shuffled, by_fold = [distinct[index] for index in order], []
        scored = shuffled[:MOST_SCORED]
        if bare:
            scored = [Conversation(own.turns, template=self.chat_template) for own in scored]
        folds = FOLDS if len(shuffled) > 2 * FOLDS else len(shuffled)
        for fold in range(folds):
            rest = [own for index, own in enumerate(shuffled) if index % folds != fold]
            refitted = fitter.topic(name, rest, description)
            trial = [refitted if own.name == name else own for own in topics]
            by_fold.append(self.chances(scored[fold::folds], trial))
        chances = torch.cat(by_fold)
        margins = (chances.amax(1) / chances[:, self.names.index(self.fallback)]).log()
        usual = margins.clamp(max=LARGEST_MARGIN).quantile(UNUSUAL_SHARE)
        return HeldOut(self.counted(chances), round(float(usual), 2))

    def off_topic(self, system: str = "") -> dict[str, int]:
        """Where the everyday prompts that the router never saw go."""
        held_out = [self.asked(text, system) for text in public_prompts()[1]]
        return self.counted(self.chances(held_out, self.fitter.router.topics))

    def reliance(self, name: str, conversations: Sequence[Conversation]) -> SystemReliance:
        """For an expert that is known by a system prompt or a wrapper, how much that decides."""
        told = Counter(filter(None, map(own_system, conversations)))
        return SystemReliance(
            held_out_without=self.held_out(name, conversations, bare=True).counts,
            off_topic_with=self.off_topic(told.most_common(1)[0][0]) if told else {},
        )

    def example(self, topic: Topic) -> str | None:
        """A prompt that reaches the expert and may be published, as its own prompts may not."""
        fitter, topics = self.fitter, self.fitter.router.topics
        nearest = fitter.nearest_public(topic)[:TRIED_EXAMPLES]
        public = [text for text in nearest if text[0].isupper() and text[-1] in ".?"]
        tracker = self.tracker(topics)
        seen = tracker.evidence(public)
        index = [own.name for own in topics].index(topic.name)
        margins = [float(tracker.scores(seen[t])[index]) - tracker.floor(seen[t]) for t in public]
        ranked = sorted(zip(margins, public, strict=True), reverse=True)
        # One that only just reaches the expert is more often a mistake than an example.
        texts = [text for margin, text in ranked if margin >= EXAMPLE_MARGIN]
        texts += [topic.description] if topic.description else []
        texts.append(f"I have a question about {topic.name.replace('_', ' ')}.")
        texts += [text for margin, text in ranked if margin < EXAMPLE_MARGIN]
        leaders = self.leaders(self.chances([self.asked(text) for text in texts], topics))
        return next((t for t, own in zip(texts, leaders, strict=True) if own == topic.name), None)
