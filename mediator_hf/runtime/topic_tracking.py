"""Follows the topic of a conversation from turn to turn, as a hidden Markov model does."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .conversations import Conversation
from .excerpts import WINDOW, Excerpt, both_ends, excerpts, with_repairs
from .fingerprints import looseness, matches
from .topic_router import Embed, Topic, TopicRouter, directions

# User turns read: the first, and the latest ones.
MAX_TURNS = 12
SIGNATURE_BITS, SYSTEM_PARAGRAPHS = 128, 12
# Logits that a system prompt adds: when it rules an expert in or out, when only one expert has
# any, and between otherwise equal experts.
DECISIVE, SUGGESTIVE, TIE_BREAK = 20.0, 8.0, 2.0
# Two system prompts are alike if at most this share of their signatures' bits differ.
ALIKE, LOGITS_PER_DISTANCE = 0.25, 40.0
# Logits for a general expert when a prompt comes in its form, or against it in another's.
OWN_FORM = 6.0


class Reading(NamedTuple):
    """The excerpt that set the topic, its `nearest` topic's `score`, and the `floor` to exceed."""

    turn: int
    text: str
    nearest: int
    score: float
    floor: float


class Evidence(NamedTuple):
    """What one text says: its `closeness`, `discriminants` and `rivals` by topic, and the probes.

    `anchored` is its likeness to public requests, and `continuing` to public follow-ups.
    """

    vector: Tensor
    closeness: Tensor
    discriminants: Tensor
    rivals: Tensor
    follow_up: float
    instruction: float
    anchored: float
    continuing: float


class Passages(NamedTuple):
    """What is `read` of a conversation's user turns, the `replies` before them, both by turn, and
    what is `told` by the `system` prompt, if any expert has one."""

    conversation: Conversation
    turns: list[tuple[str, str]]
    read: dict[int, list[Excerpt]]
    replies: dict[int, str]
    system: str
    told: list[str]

    @property
    def texts(self) -> set[str]:
        excerpts = (own.text for turn in self.read.values() for own in turn)
        return {*self.told, *self.replies.values(), *excerpts}


def signature(vector: Tensor) -> int:
    """A SimHash: similar texts share most of its bits, which are too few to give a text back."""
    sums = pad(vector, (0, -len(vector) % SIGNATURE_BITS)).view(-1, SIGNATURE_BITS).sum(0)
    return sum(1 << bit for bit, positive in enumerate((sums > 0).tolist()) if positive)


def system_logits(text: str, bits: int, topics: Sequence[Topic]) -> Tensor:
    """What a system prompt says of each topic. It says nothing if all were trained with it."""
    has = torch.tensor([own.system_signature is not None for own in topics])
    # A system prompt that is known word for word outranks one that it fits with words hidden.
    loose = torch.tensor([looseness(text, own.system_digests) for own in topics], dtype=torch.float)
    exact = loose.isfinite() & (loose == loose.min())
    differing = [(bits ^ int(own.system_signature or "0", 16)).bit_count() for own in topics]
    distances = (torch.tensor(differing) / SIGNATURE_BITS).masked_fill(~has, 1.0)
    if exact.any():
        behind, bonus = DECISIVE * ~exact, DECISIVE if (has & ~exact).any() else SUGGESTIVE
    elif text and distances.min() <= ALIKE:
        behind = (LOGITS_PER_DISTANCE * (distances - distances.min())).clamp(max=SUGGESTIVE)
        behind, bonus = behind * (behind > TIE_BREAK), SUGGESTIVE
    else:
        return -TIE_BREAK * (has & ~has.all())
    ahead = has & (behind == 0)
    singled_out = ahead.sum() == 1 and len(topics) > 1
    return -behind * has + ahead * (bonus if singled_out else TIE_BREAK * ~has.all())


def form_logits(
    conversation: Conversation, topics: Sequence[Topic], wrapped: Collection[str]
) -> Tensor:
    """For each topic and for none, what a chat message or a wrapper says.

    A general expert's subjects overlap everyone's, so its form is what sets its prompts apart.
    """
    general = torch.tensor([*(own.general and own.name not in wrapped for own in topics), False])
    if not (general.any() and any(own.name in wrapped for own in topics)):
        return torch.zeros(len(general))
    if conversation.wrapper:
        return -OWN_FORM * general
    # The others lose it, so that a follow-up is no likelier to leave its topic.
    return -OWN_FORM * (~general & (conversation.template is not None))


def nearest_two(vectors: Tensor, anchors: Tensor) -> Tensor:
    return (vectors @ anchors.T).topk(2).values.mean(1)


def rival_directions(discriminants: Tensor) -> Tensor:
    """For each topic, the others' mean discriminant without what it shares with the topic's own.

    A text that is a little like every topic is about none, but alike topics must not cancel out.
    """
    others = (discriminants.sum(0) - discriminants) / max(1, len(discriminants) - 1)
    return others - (others * discriminants).sum(1, keepdim=True) * discriminants


class TopicTracker:
    """`wrapped` names the experts that were trained with a wrapper."""

    def __init__(
        self,
        router: TopicRouter,
        topics: Sequence[Topic],
        embed: Embed,
        words: Mapping[str, int],
        wrapped: Collection[str] = (),
    ) -> None:
        self.router, self.rule, self.topics = router, router.rule, topics
        self.embed, self.words, self.wrapped = embed, words, wrapped
        self.anchors, self.follow_ups = directions(router.anchors), directions(router.follow_ups)
        self.probes = directions(router.probes)
        self.discriminants = directions(torch.stack([own.discriminant for own in topics]))
        self.rivals = rival_directions(self.discriminants)
        self.offsets = torch.tensor([own.offset for own in topics])
        self.has_general = any(own.general for own in topics)

    def floor(self, evidence: Evidence) -> float:
        rule = self.rule
        general = rule.general_floor * self.has_general
        # The topics share one prior, since one of many is often close by chance.
        crowding = math.log(len(self.topics)) / rule.sharpness
        return rule.floor + rule.floor_anchors * evidence.anchored + general + crowding

    def scores(self, evidence: Evidence) -> Tensor:
        rule = self.rule
        weight = rule.discriminant + rule.general_discriminant * self.has_general
        linear = weight * evidence.discriminants - rule.rivals * evidence.rivals
        return evidence.closeness + linear - self.offsets

    def read(self, text: str) -> list[Excerpt]:
        return with_repairs(excerpts(text), self.words)

    def evidence(self, texts: list[str]) -> dict[str, Evidence]:
        if not texts:
            return {}
        vectors = self.router.place(self.embed(texts))
        smoothed = self.router.smoothed(vectors, self.anchors)
        closeness = torch.stack([own.closeness(smoothed) for own in self.topics], dim=1)
        by_topic = zip(
            closeness, vectors @ self.discriminants.T, vectors @ self.rivals.T, strict=True
        )
        public = [nearest_two(vectors, own) for own in (self.anchors, self.follow_ups)]
        numbers = torch.column_stack([vectors @ self.probes.T, *public]).tolist()
        return {
            text: Evidence(vector, *own, *rest)
            for text, vector, own, rest in zip(texts, vectors, by_topic, numbers, strict=True)
        }

    def follow(self, conversation: Conversation) -> tuple[Tensor, Reading | None]:
        """Log-probabilities of the topics and then of none, by filtering over the user's turns."""
        return self.follow_all([conversation])[0]

    def follow_all(
        self, conversations: Sequence[Conversation]
    ) -> list[tuple[Tensor, Reading | None]]:
        """The same for several conversations, whose texts are embedded together."""
        chosen = [self._passages(own) for own in conversations]
        seen = self.evidence(sorted({text for own in chosen for text in own.texts}))
        return [self._filtered(own, seen) for own in chosen]

    def _passages(self, conversation: Conversation) -> Passages:
        conversation = self._with_system_apart(conversation)
        turns = self.router.turns(conversation)
        spoken = [index for index, (role, text) in enumerate(turns) if role == "user" and text]
        spoken = spoken[:1] + spoken[1:][1 - MAX_TURNS :]
        read = {index: self.read(turns[index][1]) for index in spoken}
        # Of two user turns in a row, the first stands in for the reply.
        replies = {index: both_ends(turns[index - 1][1]) for index in spoken[1:]}
        system = conversation.system or conversation.wrapper or ""
        told = [both_ends(system)] if any(own.system_signature for own in self.topics) else []
        return Passages(conversation, turns, read, replies, system, told)

    def _filtered(
        self, passages: Passages, seen: Mapping[str, Evidence]
    ) -> tuple[Tensor, Reading | None]:
        conversation, turns, read, replies, system, told = passages
        prior = system_logits(system, signature(seen[told[0]].vector) if told else 0, self.topics)
        belief = pad(prior - SUGGESTIVE - TIE_BREAK, (0, 1)).log_softmax(0)
        prior = pad(prior, (0, 1)) + form_logits(conversation, self.topics, self.wrapped)
        # For each topic and for none, the turn and the excerpt that would have set it.
        sources: list[tuple[int, str]] = []
        for index in read:
            pieces = [seen[own.text] for own in read[index]]
            long = len(turns[index][1]) > WINDOW
            attention = torch.stack([self._attention(own, seen, long) for own in read[index]])
            by_piece = attention.log_softmax(0) + torch.stack([self._logits(own) for own in pieces])
            fresh = by_piece.logsumexp(0)
            latest = [(index, read[index][best].text) for best in by_piece.argmax(0).tolist()]
            if index in replies:
                kept = self._kept(belief, pieces[0], seen[replies[index]], fresh)
                fresh = fresh + prior
                choices = zip(sources, latest, kept > fresh, strict=True)
                sources = [old if stays else new for old, new, stays in choices]
                belief = torch.logaddexp(kept, fresh).log_softmax(0)
            else:
                sources, belief = latest, (fresh + prior).log_softmax(0)
        if not sources:
            return belief, None
        winner = int(belief.argmax())
        turn, text = sources[winner]
        scores = self.scores(seen[text])
        nearest = winner if winner < len(scores) else int(scores.argmax())
        return belief, Reading(turn, text, nearest, scores[nearest].item(), self.floor(seen[text]))

    def _with_system_apart(self, conversation: Conversation) -> Conversation:
        """Some chat templates put the system prompt at the head of a user turn, with no marker."""
        known = {own for topic in self.topics for own in topic.system_digests}
        turns = conversation.turns
        for index, (role, text) in enumerate(turns if known and not conversation.system else ()):
            for gap in islice(re.finditer("\n\n", text), SYSTEM_PARAGRAPHS * (role == "user")):
                if matches(system := text[: gap.start()], known):
                    rest = (*turns[:index], (role, text[gap.end() :]), *turns[index + 1 :])
                    return replace(conversation, system=system, turns=rest)
        return conversation

    def _logits(self, evidence: Evidence) -> Tensor:
        """Of each topic against none, and then 0 for none itself."""
        return pad(self.rule.sharpness * (self.scores(evidence) - self.floor(evidence)), (0, 1))

    def _attention(self, excerpt: Excerpt, seen: Mapping[str, Evidence], long: bool) -> Tensor:
        """The logit that the excerpt holds the request."""
        rule, own = self.rule, seen[excerpt.text]
        if excerpt.whole:
            logit = rule.whole_long if long else rule.whole_short
        else:
            logit = (
                rule.sentence_apart * excerpt.apart
                + rule.sentence_instruction * (own.instruction * long)
                + rule.sentence_follow_up * own.follow_up
            )
        return torch.as_tensor(logit)[None]

    def _kept(self, belief: Tensor, turn: Evidence, reply: Evidence, fresh: Tensor) -> Tensor:
        """For each topic and for none, the logit that the turn continues it."""
        rule = self.rule
        staying = (
            rule.stay
            + rule.stay_follow_up * turn.follow_up
            + rule.stay_nearer * (turn.continuing - turn.anchored)
            + rule.stay_echo * float(turn.vector @ reply.vector)
        )
        discussed = (belief + rule.reply * self._logits(reply).relu()).log_softmax(0)
        return discussed + staying + rule.stay_evidence * fresh.relu()
