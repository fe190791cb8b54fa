"""Fit one topic for each expert."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mediator_hf.options import BASE_NAME
from mediator_hf.privacy import fingerprint, is_recognisable, without_hidden
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.excerpts import STOCK_SYSTEM, both_ends, excerpts
from mediator_hf.runtime.topic_router import Embed, TopicRouter
from mediator_hf.runtime.topic_tracking import SIGNATURE_BITS, Topic, directions, signature

from .background import discriminant, fit_background
from .clusters import GROUP, as_int8, group_sums
from .forms import is_generic
from .public_text import anchor_texts, public_prompts
from .rules import FittingRule
from .training_prompts import user_turns

MOST_CENTROIDS = 16
# A centroid is scaled so that its nearest prompts have this product with it.
PROMPT_PRODUCT = 0.75
# It takes this many prompts to show that an expert's subjects are broad.
GENERAL_PROMPTS = 60
# An expert is known by its system prompts if this share of its prompts has one.
SYSTEM_SHARE, MOST_SYSTEMS = 0.5, 8


def self_similarity(vectors: Tensor) -> float:
    """Return the mean cosine of each vector with its nearest neighbour."""
    return float((vectors @ vectors.T).fill_diagonal_(-1).amax(1).mean())


def telling_system(conversation: Conversation) -> str:
    """Return a prompt's system prompt, or else its wrapper, unless that is a stock one."""
    wrapper = conversation.wrapper
    text = conversation.system or (wrapper if wrapper and not is_generic(wrapper) else "")
    return "" if STOCK_SYSTEM.fullmatch(text) else text


class Breadth(NamedTuple):
    """A topic's breadth is how readily other texts come close to it.

    `median` and `high`, the 90th percentile, are of the anchors' closeness to it. `instruction` is
    that probe's score for its centroids.
    """

    median: float
    high: float
    instruction: float


def offset(rule: FittingRule, topic: Topic, breadth: Breadth) -> float:
    """Return what is taken from a topic's scores, so that a broad topic has no head start."""
    return (
        rule.offset_median * breadth.median
        + rule.offset_spread * (breadth.high - breadth.median)
        + rule.offset_instruction * max(0.0, breadth.instruction)
        + rule.offset_description * (not topic.prompts)
        + rule.offset_general * topic.general
    )


def set_topics(router: TopicRouter, topics: Sequence[Topic]) -> None:
    """Store the topics in the router's buffers and settings, in place of those that it had."""
    saved = [asdict(topic) for topic in topics]
    router.centres = torch.cat([topic.pop("centroids") for topic in saved])
    router.discriminants = torch.stack([topic.pop("discriminant") for topic in saved])
    router.settings = router.settings | {"topics": saved}


class TopicFitter:
    """A fitter makes topics of distinct, redacted conversations, and embeds each text only once.

    An expert with broad prompts is general if it also `answers_well` on everyday ones.
    """

    def __init__(
        self, router: TopicRouter, embed: Embed, answers_well: Callable[[str], bool]
    ) -> None:
        self.router, self._embed, self._answers_well = router, embed, answers_well
        self.rule = FittingRule(**router.settings["rule"])
        self._states: dict[str, Tensor] = {}
        # A router that has its background keeps it, so that its other topics stay as they are.
        if not len(router.anchors):
            fit_background(router, self.states)
        self.anchors = directions(router.anchors)

    def embed(self, texts: list[str]) -> Tensor:
        """Return the states [texts, states, width] of redacted texts, without their marks."""
        texts = [without_hidden(text).strip() for text in texts]
        if new := sorted(set(texts) - self._states.keys()):
            self._states |= dict(zip(new, self._embed(new).float().cpu(), strict=True))
        return torch.stack([self._states[text] for text in texts])

    def states(self, texts: Sequence[str]) -> Tensor:
        """Return the same for whole turns, of which the router reads both ends."""
        return self.embed([both_ends(text.strip()) for text in texts])

    def example_vectors(self, conversations: Sequence[Conversation]) -> Tensor:
        """Return a unit vector for each example, weighted to its excerpts that are like the others.

        That picks the instruction out of a document, and the request out of a dialogue.
        """
        read = [
            [part.text for text in user_turns(self.router, conversation) for part in excerpts(text)]
            or [""]
            for conversation in conversations
        ]
        placed = self.router.place(self.embed([text for texts in read for text in texts]))
        pieces = placed.split([len(texts) for texts in read])
        vectors = normalize(torch.stack([piece.mean(0) for piece in pieces]))
        for _ in range(3):
            others = zip(pieces, normalize(vectors.sum(0) - vectors), strict=True)
            weighted = [(10 * piece @ rest).softmax(0) @ piece for piece, rest in others]
            vectors = normalize(torch.stack(weighted))
        return vectors

    def topic(
        self, name: str, conversations: Sequence[Conversation], description: str | None
    ) -> Topic:
        """Fit an expert's topic to its conversations and its description. One of them will do."""
        router = self.router
        topic = Topic(name, router.anchors[:0].cpu(), router.anchors[0].cpu(), lengths=[])
        if conversations:
            vectors = self.example_vectors(conversations)
            if len(vectors) < GROUP:
                # A mean of so few prompts would reveal them, so use the nearest public texts.
                vectors = self.anchors[(self.anchors @ vectors.mean(0)).topk(GROUP).indices]
            smoothed = self.rule.smoothed(vectors, self.anchors)
            centroids = as_int8(group_sums(smoothed, MOST_CENTROIDS))
            products = (smoothed @ directions(centroids).T).topk(GROUP, dim=0).values.mean(0)
            topic = replace(
                topic,
                centroids=centroids,
                discriminant=discriminant(router, vectors),
                lengths=[round(PROMPT_PRODUCT / max(p, 0.3), 2) for p in products.tolist()],
                prompts=len(vectors),
                general=name != BASE_NAME and self._is_broad(vectors) and self._answers_well(name),
            )
        return self.described(self._with_systems(topic, conversations), description)

    def described(self, topic: Topic, description: str | None) -> Topic:
        """Return the topic with this description in place of any that it had."""
        if topic.description:
            topic = replace(topic, centroids=topic.centroids[:-1], lengths=topic.lengths[:-1])
        if description:
            vector = self.router.place(self.states([description]))
            centroid = as_int8(self.rule.smoothed(vector, self.anchors))
            centroids = torch.cat([topic.centroids, centroid])
            topic = replace(topic, centroids=centroids, lengths=[*topic.lengths, 1.0])
            if not topic.prompts:
                topic = replace(topic, discriminant=discriminant(self.router, vector))
        shift = offset(self.rule, topic, self.breadth(topic))
        return replace(topic, description=description, offset=round(shift, 4))

    def breadth(self, topic: Topic) -> Breadth:
        median, high = topic.closeness(self.anchors).quantile(torch.tensor([0.5, 0.9])).tolist()
        middle = normalize(directions(topic.centroids).mean(0), dim=0)
        return Breadth(median, high, float(middle @ directions(self.router.probes)[1]))

    def _is_broad(self, vectors: Tensor) -> bool:
        """Return whether the prompts are hardly more alike than everyday ones."""
        sample = vectors[:: max(1, len(vectors) // 100)][:100]
        if len(sample) < GENERAL_PROMPTS:
            return False
        public = self.router.place(self.states(public_prompts()[0][: len(sample)]))
        return self_similarity(sample) < self.rule.general_kinship * self_similarity(public)

    def _with_systems(self, topic: Topic, conversations: Sequence[Conversation]) -> Topic:
        """Return the topic with the fingerprints of its usual system prompts, if it has such."""
        systems = sorted(
            text for text in map(telling_system, conversations) if text and is_recognisable(text)
        )
        if not systems or len(systems) < SYSTEM_SHARE * len(conversations):
            return topic
        usual = Counter(map(fingerprint, systems)).most_common(MOST_SYSTEMS)
        bits = signature(self.router.place(self.states(systems)).mean(0))
        return replace(
            topic,
            system_digests=sorted(digest for digest, _ in usual),
            system_signature=f"{bits:0{SIGNATURE_BITS // 4}x}",
        )

    def nearest_public(self, topic: Topic) -> list[str]:
        """Return the public prompts, starting with those that are most like the topic."""
        groups = anchor_texts(self.anchors.shape[1]).groups
        order = topic.closeness(self.anchors[: len(groups)]).argsort(descending=True, stable=True)
        return [text for index in order.tolist() for text in groups[index]]
