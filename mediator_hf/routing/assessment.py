"""Measures a topic router on prompts that it was not fitted on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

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


def asked(text: str) -> Conversation:
    return Conversation((("user", text.strip()),))


class Assessor:
    """`names` are the members, and `fallback` is the one that takes prompts with no topic."""

    def __init__(
        self, fitter: TopicFitter, words: Mapping[str, int], names: Sequence[str], fallback: str
    ) -> None:
        self.fitter, self.words, self.names, self.fallback = fitter, words, list(names), fallback

    def tracker(self, topics: Sequence[Topic]) -> TopicTracker:
        return TopicTracker(self.fitter.router, topics, self.fitter.embed, self.words)

    def leaders(self, conversations: Sequence[Conversation], topics: Sequence[Topic]) -> list[str]:
        fitter, router, tracker = self.fitter, self.fitter.router, self.tracker(topics)
        # In one batch, which is quicker than each conversation's own.
        turns = (text for own in conversations for text in fitter.user_turns(own))
        fitter.embed(["", *(own.text for text in turns for own in tracker.read(text))])
        beliefs = map(tracker.follow, conversations)
        fallback = self.names.index(self.fallback)
        chances = (router.by_member(belief, len(self.names), fallback) for belief, _ in beliefs)
        return [self.names[int(own.argmax())] for own in chances]

    def counted(self, leaders: Sequence[str]) -> dict[str, int]:
        return dict.fromkeys(self.names, 0) | Counter(leaders)

    def held_out(
        self, name: str, conversations: Sequence[Conversation], bare: bool = False
    ) -> dict[str, int] | None:
        """Where a topic's prompts go when it is fitted without them; None if it can spare none.

        They are asked without their system prompts and wrappers if `bare`.
        """
        fitter, topics = self.fitter, self.fitter.router.topics
        [description] = (own.description for own in topics if own.name == name)
        distinct = fitter.distinct(conversations)
        if len(distinct) <= GROUP:
            return None
        order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0)).tolist()
        shuffled, leaders = [distinct[index] for index in order], []
        scored = [Conversation(own.turns) if bare else own for own in shuffled[:MOST_SCORED]]
        folds = FOLDS if len(shuffled) > 2 * FOLDS else len(shuffled)
        for fold in range(folds):
            rest = [own for index, own in enumerate(shuffled) if index % folds != fold]
            refitted = fitter.topic(name, rest, description)
            trial = [refitted if own.name == name else own for own in topics]
            leaders += self.leaders(scored[fold::folds], trial)
        return self.counted(leaders)

    def off_topic(self, system: str = "") -> dict[str, int]:
        """Where the everyday prompts that the router never saw go."""
        held_out = [replace(asked(text), system=system) for text in public_prompts()[1]]
        return self.counted(self.leaders(held_out, self.fitter.router.topics))

    def reliance(self, name: str, conversations: Sequence[Conversation]) -> SystemReliance:
        """For an expert that is known by a system prompt or a wrapper, how much that decides."""
        told = Counter(filter(None, map(own_system, conversations)))
        return SystemReliance(
            held_out_without=self.held_out(name, conversations, bare=True) or {},
            off_topic_with=self.off_topic(told.most_common(1)[0][0]),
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
        leaders = self.leaders([asked(text) for text in texts], topics)
        return next((t for t, own in zip(texts, leaders, strict=True) if own == topic.name), None)
