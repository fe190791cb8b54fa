"""Measure a router on prompts that it was not fitted on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from mediator_hf.runtime.conversation_routing import expert_probabilities
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.topic_scores import Topic
from mediator_hf.runtime.tracking import Tracker

from .clusters import GROUP
from .enrolment import Enrolment
from .public_text import public_prompts
from .regression import Course
from .rewording import template_numbers
from .teaching import Teacher
from .training_prompts import TrainingPrompt

FOLDS = 5
# A fold is a whole router to fit, so a large one asks only the folds that hold this many topics.
TOPICS_IN_FOLDS = 1280
# This many pairs of a conversation and a topic are judged at once.
PAIRS_AT_ONCE = 200_000
TRIED_EXAMPLES = 20
# This share of an expert's held-out prompts lies under its usual margin.
UNUSUAL_SHARE = 0.05
# An example must be nearer to an expert's prompts than this share of them are to the rest.
ATYPICAL_SHARE = 0.25
# This keeps a margin finite when the fallback's probability underflows.
LARGEST_MARGIN = 30.0

Counts = dict[str, int]


@dataclass
class Assessor:
    """An assessor routes conversations among the experts `names`, as the teacher's router would.

    The `fallback` takes those that have no topic. Public prompts are asked as chat messages if
    there is a `chat_template`. `wrapped` names the experts that have a wrapper.
    """

    teacher: Teacher
    names: list[str]
    fallback: str
    chat_template: str | None
    wrapped: list[str]

    def tracker(self, topics: Sequence[Topic]) -> Tracker:
        return self.teacher.tracker(topics, self.wrapped)

    def asked(self, text: str, system: str = "") -> Conversation:
        return Conversation((("user", text.strip()),), system, template=self.chat_template)

    def chances(self, conversations: Sequence[Conversation], tracker: Tracker) -> Tensor:
        """Return the probabilities [conversations, experts] that the tracker gives."""
        owners = [topic.name for topic in tracker.scorer.topics]
        step = max(1, PAIRS_AT_ONCE // len(owners))
        batches = (conversations[at : at + step] for at in range(0, len(conversations), step))
        beliefs = torch.stack(
            [found.belief for batch in batches for found in tracker.follow(batch)]
        )
        return expert_probabilities(beliefs, owners, self.names, self.fallback)

    def leaders(self, chances: Tensor) -> list[str]:
        return [self.names[index] for index in chances.argmax(1).tolist()]

    def counted(self, chances: Tensor) -> Counts:
        """Return how many rows of the probabilities each expert leads, if it leads any."""
        counts = Counter(chances.argmax(1).tolist())
        return {self.names[index]: counts[index] for index in sorted(counts)}

    def usual_margin(self, chances: Tensor) -> float:
        """Return the logits by which nearly all rows' leaders beat the fallback."""
        margins = (chances.amax(1) / chances[:, self.names.index(self.fallback)]).log()
        return round(float(margins.clamp(max=LARGEST_MARGIN).quantile(UNUSUAL_SHARE)), 2)

    def off_topic(self, tracker: Tracker, system: str = "") -> Counts:
        """Count where the everyday prompts that the router never saw go, after a system prompt."""
        held_out = [self.asked(text, system) for text in public_prompts()[1]]
        return self.counted(self.chances(held_out, tracker))

    def examples(
        self,
        topics: Sequence[Topic],
        prompts: Mapping[str, Sequence[TrainingPrompt]],
        earlier: Mapping[str, str],
        tracker: Tracker,
    ) -> dict[str, str]:
        """Return, by expert, a typical public prompt that reaches it, or else its description.

        The experts' own `prompts` may not be published, so there is often no example. If they are
        not at hand, the `earlier` example stays for as long as it reaches the expert.
        """
        tried: list[tuple[str, str]] = []
        for topic in topics:
            own = prompts.get(topic.name, ())
            typical = (
                self._typical_public_prompts(topic, own)
                if len(own) > 1
                else [earlier.get(topic.name)]
            )
            tried += [(topic.name, text) for text in (*typical, topic.description) if text]
        if not (texts := list(dict.fromkeys(text for _, text in tried))):
            return {}
        chances = self.chances([self.asked(text) for text in texts], tracker)
        leaders, examples = dict(zip(texts, self.leaders(chances), strict=True)), dict[str, str]()
        for name, text in tried:
            if leaders[text] == name:
                examples.setdefault(name, text)
        return examples

    def _typical_public_prompts(self, topic: Topic, prompts: Sequence[TrainingPrompt]) -> list[str]:
        """Return the public prompts that are as near to one of `prompts` as most of those are."""
        teacher = self.teacher
        nearest = teacher.nearest_public(topic)[:TRIED_EXAMPLES]
        texts = [text for text in nearest if text[0].isupper() and text[-1] in ".?"] or nearest
        openings = [teacher.requests(prompt.redacted)[0].readings[0].text for prompt in prompts]
        known, public = teacher.vectors(openings), teacher.vectors(texts)
        usual = (known @ known.T).fill_diagonal_(-1).amax(1).quantile(ATYPICAL_SHARE)
        ranked = sorted(zip((public @ known.T).amax(1).tolist(), texts, strict=True), reverse=True)
        return [text for cosine, text in ranked if cosine >= usual]


class Folds:
    """Each fold is a router that has learnt the `course` without a part of each expert's `prompts`.

    The parts are random, or else they go `by_template`, which holds out together the prompts that
    start or end alike.
    """

    def __init__(
        self,
        assessor: Assessor,
        course: Course | Enrolment,
        prompts: Mapping[str, Sequence[TrainingPrompt]],
        by_template: bool = False,
    ) -> None:
        self.assessor = assessor
        self.asked_folds = min(FOLDS, max(1, TOPICS_IN_FOLDS // len(course.topics)))
        self.prompts = {name: rows for name, rows in prompts.items() if len(rows) > GROUP}
        self.folds: dict[str, list[int]] = {}
        for name, rows in self.prompts.items():
            typed = [row.typed for row in rows]
            groups = template_numbers(typed) if by_template else range(len(rows))
            self.folds[name] = [group % FOLDS for group in groups]
        # A fold is fitted only if one of its prompts is asked.
        self._tracker = cache(lambda fold: assessor.tracker(course.taught(self._held_out(fold))))

    def _held_out(self, fold: int) -> dict[str, list[int]]:
        return {
            name: [number for number, its_fold in enumerate(folds) if its_fold == fold]
            for name, folds in self.folds.items()
        }

    def chances(
        self, asked: Callable[[TrainingPrompt, int], Conversation], most: Mapping[str, int]
    ) -> dict[str, Tensor]:
        """Return the probabilities for the first `most` prompts of each expert that it names.

        `asked` turns a prompt and a seed into what is routed.
        """
        rows: dict[str, list[Tensor]] = {name: [] for name in self.prompts}
        seeds = {name: 1000 * place for place, name in enumerate(self.prompts)}
        for fold in range(self.asked_folds):
            put = [
                (name, asked(self.prompts[name][number], seeds[name] + number))
                for name, numbers in self._held_out(fold).items()
                for number in numbers
                if number < most.get(name, 0)
            ]
            if put:
                names, conversations = zip(*put, strict=True)
                chances = self.assessor.chances(conversations, self._tracker(fold))
                for name, row in zip(names, chances, strict=True):
                    rows[name].append(row)
        return {name: torch.stack(found) for name, found in rows.items() if found}

    def counts(
        self, asked: Callable[[TrainingPrompt, int], Conversation], most: Mapping[str, int]
    ) -> dict[str, Counts]:
        """Return where those prompts go."""
        found = self.chances(asked, most)
        return {name: self.assessor.counted(chances) for name, chances in found.items()}
