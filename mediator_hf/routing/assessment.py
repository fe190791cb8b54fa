"""Measure a topic router on prompts that it was not fitted on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mediator_hf.repository.report.router_report import SystemReliance
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.topic_tracking import Topic

from .clusters import GROUP
from .public_text import public_prompts
from .topics import TopicFitter, telling_system
from .training_prompts import TrainingPrompt, user_turns

FOLDS = 5
MOST_SCORED = 300
TRIED_EXAMPLES = 20
# This share of an expert's held-out prompts lies under its usual margin.
UNUSUAL_SHARE = 0.05
# An example must be nearer to an expert's prompts than this share of them are to the rest.
ATYPICAL_SHARE = 0.25
# This keeps a margin finite when the fallback's probability underflows.
LARGEST_MARGIN = 30.0


class HeldOut(NamedTuple):
    """This says where an expert's prompts went, and by what margin most beat the fallback."""

    counts: dict[str, int]
    usual_margin: float = 0.0


@dataclass
class Assessor:
    """An assessor routes prompts among the experts `names` with the fitter's router.

    The `fallback` takes the prompts that have no topic. Public prompts are asked as chat messages
    if there is a `chat_template`. `wrapped` names the experts that have a wrapper.
    """

    fitter: TopicFitter
    names: list[str]
    fallback: str
    chat_template: str | None
    wrapped: list[str]
    # By name and fold, these are the topics that `held_out` has fitted without that fold.
    _refitted: dict[tuple[str, int], Topic] = field(default_factory=dict, init=False)

    def asked(self, text: str, system: str = "") -> Conversation:
        return Conversation((("user", text.strip()),), system, template=self.chat_template)

    @torch.inference_mode()
    def chances(self, conversations: Sequence[Conversation], topics: list[Topic]) -> Tensor:
        """Return the probabilities [conversations, experts] that these topics would give."""
        router = self.fitter.router
        followed = router.tracker(topics, self.fitter.embed, self.wrapped).follow(conversations)
        rows = [router.probabilities(belief, self.names, self.fallback) for belief, _ in followed]
        return torch.stack(rows)

    def leaders(self, chances: Tensor) -> list[str]:
        return [self.names[index] for index in chances.argmax(1).tolist()]

    def counted(self, chances: Tensor) -> dict[str, int]:
        """Return how many rows of the probabilities each expert leads."""
        return dict.fromkeys(self.names, 0) | Counter(self.leaders(chances))

    def held_out(self, name: str, prompts: Sequence[TrainingPrompt], bare: bool = False) -> HeldOut:
        """Find where a topic's prompts go when it is fitted without them, if it can spare any.

        They are asked without their system prompts and wrappers if `bare`. The counts are of the
        prompts as they were typed. The margin is stored, so it is that of the redacted ones.
        """
        if len(prompts) <= GROUP:
            return HeldOut({})
        fitter, topics = self.fitter, self.fitter.router.topics
        [description] = (topic.description for topic in topics if topic.name == name)
        folds = FOLDS if len(prompts) > 2 * FOLDS else len(prompts)
        typed, redacted = [], []
        for fold in range(folds):
            if (name, fold) not in self._refitted:
                rest = [prompt.redacted for at, prompt in enumerate(prompts) if at % folds != fold]
                self._refitted[name, fold] = fitter.topic(name, rest, description)
            refitted = self._refitted[name, fold]
            trial = [refitted if topic.name == name else topic for topic in topics]
            held = prompts[:MOST_SCORED][fold::folds]
            asked = [prompt.typed for prompt in held]
            if bare:
                asked = [Conversation(whole.turns, template=self.chat_template) for whole in asked]
            typed.append(self.chances(asked, trial))
            hidden = [prompt.redacted for prompt in held]
            redacted.append(typed[-1] if hidden == asked else self.chances(hidden, trial))
        chances = torch.cat(redacted)
        margins = (chances.amax(1) / chances[:, self.names.index(self.fallback)]).log()
        return HeldOut(
            self.counted(torch.cat(typed)),
            round(float(margins.clamp(max=LARGEST_MARGIN).quantile(UNUSUAL_SHARE)), 2),
        )

    def off_topic(self, system: str = "") -> dict[str, int]:
        """Count where the everyday prompts that the router never saw go, after a system prompt."""
        held_out = [self.asked(text, system) for text in public_prompts()[1]]
        return self.counted(self.chances(held_out, self.fitter.router.topics))

    def reliance(self, name: str, prompts: Sequence[TrainingPrompt]) -> SystemReliance:
        """Measure how much an expert's system prompt or wrapper decides."""
        told = Counter(filter(None, (telling_system(prompt.typed) for prompt in prompts)))
        return SystemReliance(
            held_out_without=self.held_out(name, prompts, bare=True).counts,
            off_topic_with=self.off_topic(told.most_common(1)[0][0]) if told else {},
        )

    def example(
        self, topic: Topic, prompts: Sequence[TrainingPrompt], earlier: str | None
    ) -> str | None:
        """Return a public prompt that is typical of an expert and reaches it, or its description.

        The expert's own `prompts` may not be published, so there is often no example. If they are
        not at hand, the `earlier` example stays for as long as it reaches the expert.
        """
        topics = self.fitter.router.topics
        typical = self._typical_public_prompts(topic, prompts) if len(prompts) > 1 else [earlier]
        texts = [text for text in (*typical, topic.description) if text]
        if not texts:
            return None
        leaders = self.leaders(self.chances([self.asked(text) for text in texts], topics))
        reached = (
            text for text, leader in zip(texts, leaders, strict=True) if leader == topic.name
        )
        return next(reached, None)

    def _typical_public_prompts(self, topic: Topic, prompts: Sequence[TrainingPrompt]) -> list[str]:
        """Return the public prompts that are as near to one of `prompts` as most of those are."""
        fitter, router = self.fitter, self.fitter.router
        nearest = fitter.nearest_public(topic)[:TRIED_EXAMPLES]
        texts = [text for text in nearest if text[0].isupper() and text[-1] in ".?"] or nearest
        openings = ["".join(user_turns(router, prompt.redacted)[:1]) for prompt in prompts]
        known, public = (router.place(fitter.states(part)) for part in (openings, texts))
        usual = (known @ known.T).fill_diagonal_(-1).amax(1).quantile(ATYPICAL_SHARE)
        ranked = sorted(zip((public @ known.T).amax(1).tolist(), texts, strict=True), reverse=True)
        return [text for cosine, text in ranked if cosine >= usual]
