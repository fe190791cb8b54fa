"""Turn an expert's redacted prompts and description into what its topic learns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mediator_hf.options import BASE_NAME
from mediator_hf.privacy import fingerprint, is_recognisable, without_hidden
from mediator_hf.runtime.client_signals import SIGNATURE_BITS, both_ends, signature
from mediator_hf.runtime.conversation_routing import Embed, directions
from mediator_hf.runtime.conversations import Conversation
from mediator_hf.runtime.request_finder import Request
from mediator_hf.runtime.topic_scores import PRODUCTS, Topic
from mediator_hf.runtime.tracking import Tracker
from mediator_hf.runtime.trained_router import TrainedRouter

from .background import fit_background
from .clusters import GROUP, as_int8
from .networks import FAMILIES, family_of
from .public_text import anchor_texts, public_prompts
from .regression import NO_PROMPT, Lesson
from .training_prompts import telling_system, user_turns

# A reading that holds less of a request than this is not learnt from.
LEAST_RECALL = 0.15
# This is how sharply a prompt is reduced to the reading that is most like the other prompts.
LIKENESS_LOGITS = 10
# It takes this many prompts to show that an expert's subjects are broad.
GENERAL_PROMPTS = 60
# An expert is known by its system prompts if this share of its prompts has one.
SYSTEM_SHARE, MOST_SYSTEMS = 0.5, 8


def self_similarity(vectors: Tensor) -> float:
    """Return the mean cosine of each vector with its nearest neighbour."""
    return float((vectors @ vectors.T).fill_diagonal_(-1).amax(1).mean())


def shared_parts(pieces: Sequence[Tensor]) -> Tensor:
    """Return a unit vector for each prompt's `pieces`, weighted to those like the other prompts.

    That picks "Answer in JSON." out of requests on any subject, and mends the finder's mistakes.
    """
    vectors = normalize(torch.stack([piece.mean(0) for piece in pieces]))
    for _ in range(3):
        others = zip(pieces, normalize(vectors.sum(0) - vectors), strict=True)
        weighted = [(LIKENESS_LOGITS * piece @ rest).softmax(0) @ piece for piece, rest in others]
        vectors = normalize(torch.stack(weighted))
    return vectors


class Teacher:
    """A teacher reads texts as the `router` will, but reads and embeds each only once."""

    def __init__(self, router: TrainedRouter, embed: Embed) -> None:
        self.router, self._embed = router, embed
        self._states: dict[str, Tensor] = {}
        self.find = cache(lambda turn: router.find(without_hidden(turn)))
        # A router that has its background keeps it, since its topics are placed by it.
        if not len(router.anchors):
            fit_background(router, self.states)
        self.anchors = directions(router.anchors)

    def states(self, texts: Sequence[str]) -> Tensor:
        """Return the states [texts, states, width] of redacted texts, without their marks."""
        texts = [without_hidden(text).strip() for text in texts]
        if new := sorted({text for text in texts if text not in self._states}):
            self._states |= dict(zip(new, self._embed(new).float().cpu(), strict=True))
        return torch.stack([self._states[text] for text in texts])

    def vectors(self, texts: Sequence[str]) -> Tensor:
        return self.router.place(self.states(texts))

    def tracker(self, topics: Sequence[Topic], wrapped: Collection[str] = ()) -> Tracker:
        """Return a tracker of the `topics`. The experts named in `wrapped` have a wrapper."""
        return self.router.tracker(self.router.scorer(topics), self.find, self.states, wrapped)

    def blank_topic(self, name: str) -> Topic:
        nothing = self.router.anchors[:0].cpu()
        weights = torch.zeros(2, (1 + PRODUCTS) * self.router.size)
        return Topic(name=name, centroids=nothing, pinned=nothing, weights=weights)

    def requests(self, conversation: Conversation) -> list[Request]:
        """Return the user's turns that ask something new, or else the likeliest to."""
        turns = [self.find(text) for text in user_turns(self.router, conversation) or [""]]
        fresh = [request for request in turns if request.is_new]
        return fresh or [max(turns, key=lambda request: float(request.kinds[0]))]

    def prompted(self, topic: Topic, prompts: Sequence[Conversation]) -> tuple[Topic, Lesson]:
        """Return the topic with the profile of these distinct prompts, and their lesson."""
        found = [(at, each) for at, prompt in enumerate(prompts) for each in self.requests(prompt)]
        read = [
            [r.text for r in each.readings if r.recall > LEAST_RECALL and not r.is_repaired]
            or [each.readings[0].text]
            for _, each in found
        ]
        placed = self.vectors([text for texts in read for text in texts])
        vectors = shared_parts(placed.split([len(texts) for texts in read]))
        numbers = [at for at, _ in found]
        if len(prompts) < GROUP:
            # So few prompts would show through, so the nearest public texts stand in for them.
            vectors = self.anchors[(self.anchors @ vectors.mean(0)).topk(GROUP).indices]
            numbers = [0] * GROUP
        languages = torch.stack([request.languages for _, request in found]).mean(0)
        topic = replace(
            self._with_systems(topic, prompts),
            prompts=len(prompts),
            languages=[round(share, 2) for share in languages.tolist()],
            general=topic.name != BASE_NAME and self._is_broad(vectors),
        )
        if topic.name != BASE_NAME and (words := re.findall(r"[^\W\d_]{3,}", topic.name)):
            # A name such as "lost_card" says what its expert is for.
            vectors = torch.cat([vectors, self.vectors([" ".join(words)])])
            numbers.append(NO_PROMPT)
        return topic, Lesson(vectors, torch.tensor(numbers))

    def described(self, topic: Topic, description: str | None) -> Topic:
        """Return the topic with this description pinned, in place of any that it had."""
        if description in (None, topic.description):
            return topic
        pinned = torch.cat([as_int8(self.vectors([description])), topic.corrections])
        return replace(topic, description=description, pinned=pinned)

    def _is_broad(self, vectors: Tensor) -> bool:
        """Return whether the prompts are hardly more alike than everyday ones."""
        sample = vectors[:: max(1, len(vectors) // 100)][:100]
        if len(sample) < GENERAL_PROMPTS:
            return False
        public = self.vectors(public_prompts()[0][: len(sample)])
        family = FAMILIES[family_of(self.router.settings["encoder"])]
        return self_similarity(sample) < family.broad * self_similarity(public)

    def _with_systems(self, topic: Topic, prompts: Sequence[Conversation]) -> Topic:
        """Return the topic with the fingerprints of its usual system prompts, if it has such."""
        systems = sorted(
            text for text in map(telling_system, prompts) if text and is_recognisable(text)
        )
        if not systems or len(systems) < SYSTEM_SHARE * len(prompts):
            return replace(topic, system_digests=[], system_signature=None)
        usual = Counter(map(fingerprint, systems)).most_common(MOST_SYSTEMS)
        bits = signature(self.vectors([both_ends(system) for system in systems]).mean(0))
        return replace(
            topic,
            system_digests=sorted(digest for digest, _ in usual),
            system_signature=f"{bits:0{SIGNATURE_BITS // 4}x}",
        )

    def nearest_public(self, topic: Topic) -> list[str]:
        """Return the public prompts, starting with those that are most like the topic."""
        groups = anchor_texts(self.router.size).groups
        cosines = (self.anchors[: len(groups)] @ topic.directions.T).amax(1)
        order = cosines.argsort(descending=True, stable=True)
        return [text for index in order.tolist() for text in groups[index]]
