"""Measures a topic router on prompts that it was not fitted on."""

from collections import Counter
from collections.abc import Sequence

import torch

from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.excerpts import both_ends
from mediator_hf.runtime.topic_router import Topic
from mediator_hf.runtime.topic_tracking import TopicTracker

from .clusters import GROUP
from .public_text import public_prompts
from .topics import TopicFitter

FOLDS = 5
MOST_SCORED = 300
TRIED_EXAMPLES, EXAMPLE_MARGIN = 20, 0.1


def asked(text: str) -> Conversation:
    return Conversation((("user", text.strip()),))


class Assessor:
    """`names` are the members, and `fallback` is the one that takes prompts with no topic."""

    def __init__(self, fitter: TopicFitter, names: Sequence[str], fallback: str) -> None:
        self.fitter, self.names, self.fallback = fitter, list(names), fallback

    def leaders(self, conversations: Sequence[Conversation], topics: Sequence[Topic]) -> list[str]:
        fitter, router = self.fitter, self.fitter.router
        # In one batch, which is quicker than each conversation's own.
        fitter.embed(["", *(text for own in conversations for text in fitter.excerpts_of(own))])
        beliefs = map(
            TopicTracker(router, topics, fitter.embed, fitter.words).follow, conversations
        )
        fallback = self.names.index(self.fallback)
        chances = (router.by_member(belief, len(self.names), fallback) for belief, _ in beliefs)
        return [self.names[int(own.argmax())] for own in chances]

    def counted(self, leaders: Sequence[str]) -> dict[str, int]:
        return dict.fromkeys(self.names, 0) | Counter(leaders)

    def held_out(self, name: str, conversations: Sequence[Conversation]) -> dict[str, int] | None:
        """Where a topic's prompts go when it is fitted without them; None if it can spare none."""
        fitter, topics = self.fitter, self.fitter.router.topics
        [description] = (own.description for own in topics if own.name == name)
        # Repeats of a prompt go in one fold, or each would vouch for the other.
        read = [fitter.excerpts_of(own) for own in conversations]
        distinct = dict(sorted(zip(read, conversations, strict=True), key=lambda pair: pair[0]))
        if len(distinct) <= GROUP:
            return None
        order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0)).tolist()
        shuffled, leaders = [list(distinct.values())[index] for index in order], []
        folds = FOLDS if len(shuffled) > 2 * FOLDS else len(shuffled)
        for fold in range(folds):
            rest = [own for index, own in enumerate(shuffled) if index % folds != fold]
            refitted = fitter.topic(name, rest, description)
            trial = [refitted if own.name == name else own for own in topics]
            leaders += self.leaders(shuffled[:MOST_SCORED][fold::folds], trial)
        return self.counted(leaders)

    def off_topic(self) -> dict[str, int]:
        """Where the everyday prompts that the router never saw go."""
        held_out = [asked(text) for text in public_prompts()[1]]
        return self.counted(self.leaders(held_out, self.fitter.router.topics))

    def example(self, topic: Topic) -> str | None:
        """A prompt that reaches the expert and may be published, as its own prompts may not."""
        fitter, topics = self.fitter, self.fitter.router.topics
        nearest = fitter.nearest_public(topic)[:TRIED_EXAMPLES]
        public = [text for text in nearest if text[0].isupper() and text[-1] in ".?"]
        read = [both_ends(text, fitter.words) for text in public]
        seen = TopicTracker(fitter.router, topics, fitter.embed, fitter.words).evidence(read)
        index = [own.name for own in topics].index(topic.name)
        margins = [float(seen[text].scores[index]) - seen[text].floor for text in read]
        ranked = sorted(zip(margins, public, strict=True), reverse=True)
        # One that only just reaches the expert is more often a mistake than an example.
        texts = [text for margin, text in ranked if margin >= EXAMPLE_MARGIN]
        texts += [topic.description] if topic.description else []
        texts.append(f"I have a question about {topic.name.replace('_', ' ')}.")
        texts += [text for margin, text in ranked if margin < EXAMPLE_MARGIN]
        leaders = self.leaders([asked(text) for text in texts], topics)
        return next((t for t, own in zip(texts, leaders, strict=True) if own == topic.name), None)
