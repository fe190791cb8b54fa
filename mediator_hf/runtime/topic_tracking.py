"""Follows the topic of a conversation from turn to turn, as a hidden Markov model does."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .conversations import Conversation
from .excerpts import WINDOW, Excerpt, both_ends, digest, excerpts
from .topic_router import Embed, Topic, TopicRouter, directions

# User turns read: the first, and the latest ones.
MAX_TURNS = 12
# An anchor counts less against the experts by this multiple of their closeness to it.
CLAIM = 1.2
SIGNATURE_BITS, SYSTEM_PARAGRAPHS = 128, 12
# Logits that a system prompt adds: when it rules an expert in or out, when only one expert has
# any, and between otherwise equal experts.
DECISIVE, SUGGESTIVE, TIE_BREAK = 20.0, 8.0, 2.0
# Two system prompts are alike if at most this share of their signatures' bits differ.
ALIKE, LOGITS_PER_DISTANCE = 0.25, 40.0


class Reading(NamedTuple):
    """The excerpt that set the topic, its `nearest` topic's `score`, and the `floor` to exceed."""

    turn: int
    text: str
    nearest: int
    score: float
    floor: float


class Evidence(NamedTuple):
    """What one text says: its `scores` by topic, its likeness to the anchors, and the probes."""

    vector: Tensor
    scores: Tensor
    floor: float
    anchored: float
    follow_up: float
    instruction: float


def signature(vector: Tensor) -> int:
    """A SimHash: similar texts share most of its bits, which are too few to give a text back."""
    sums = pad(vector, (0, -len(vector) % SIGNATURE_BITS)).view(-1, SIGNATURE_BITS).sum(0)
    return sum(1 << bit for bit, positive in enumerate((sums > 0).tolist()) if positive)


def system_logits(text: str, bits: int, topics: Sequence[Topic]) -> Tensor:
    """What a system prompt says of each topic. It says nothing if all were trained with it."""
    has = torch.tensor([own.system_signature is not None for own in topics])
    exact = torch.tensor([digest(text) in own.system_digests for own in topics])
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


def log_length(text: str) -> float:
    """0 for a usual short request."""
    return math.log(min(max(len(text), 5), 150) / 37)


class TopicTracker:
    def __init__(
        self, router: TopicRouter, topics: Sequence[Topic], embed: Embed, words: Mapping[str, int]
    ) -> None:
        self.router, self.rule, self.topics = router, router.rule, topics
        self.embed, self.words = embed, words
        self.anchors, self.probes = directions(router.anchors), directions(router.probes)
        self.discriminants = directions(torch.stack([own.discriminant for own in topics]))
        self.offsets, self.spreads = torch.tensor([(own.offset, own.spread) for own in topics]).T
        self.has_general = any(own.general for own in topics)
        claims = (self._closeness(self.anchors) - self.offsets).amax(1).relu()
        self.unclaimed = (1 - CLAIM * claims).relu()

    def _closeness(self, vectors: Tensor) -> Tensor:
        return torch.stack([own.closeness(vectors) for own in self.topics], dim=1)

    def evidence(self, texts: list[str]) -> dict[str, Evidence]:
        if not texts:
            return {}
        rule, vectors = self.rule, self.router.place(self.embed(texts))
        smoothed = self.router.smoothed(vectors, self.anchors)
        weight = rule.discriminant + rule.general_discriminant * self.has_general
        scores = self._closeness(smoothed) + weight * vectors @ self.discriminants.T - self.offsets
        cosines = smoothed @ self.anchors.T
        anchored, unclaimed = (
            c.topk(2).values.mean(1) for c in (cosines, cosines * self.unclaimed)
        )
        floors = rule.floor + rule.floor_spread * self.spreads[scores.argmax(1)]
        floors += rule.floor_anchors * anchored + rule.floor_unclaimed * unclaimed
        floors = floors.clamp(min=rule.lowest_floor) + rule.general_floor * self.has_general
        numbers = torch.stack([floors, anchored], dim=1)
        numbers = torch.cat([numbers, vectors @ self.probes.T], dim=1)
        rows = zip(texts, vectors, scores, numbers.tolist(), strict=True)
        return {text: Evidence(vector, own, *rest) for text, vector, own, rest in rows}

    def follow(self, conversation: Conversation) -> tuple[Tensor, Reading | None]:
        """Log-probabilities of the topics and then of none, by filtering over the user's turns."""
        conversation, words = self._with_system_apart(conversation), self.words
        turns = self.router.turns(conversation)
        spoken = [index for index, (role, text) in enumerate(turns) if role == "user" and text]
        spoken = spoken[:1] + spoken[1:][1 - MAX_TURNS :]
        read = {index: excerpts(turns[index][1], words) for index in spoken}
        replies = {index: both_ends(turns[index - 1][1], words) for index in spoken[1:]}
        system = conversation.system or conversation.wrapper or ""
        signed = any(own.system_signature for own in self.topics)
        told = [both_ends(system, words)] if signed else []
        texts = {*told, *replies.values(), *(own.text for i in spoken for own in read[i])}
        seen = self.evidence(sorted(texts))
        prior = system_logits(system, signature(seen[told[0]].vector) if told else 0, self.topics)
        belief = pad(prior - SUGGESTIVE - TIE_BREAK, (0, 1)).log_softmax(0)
        readings: list[Reading | None] = [None] * len(belief)
        for index in spoken:
            pieces = [seen[own.text] for own in read[index]]
            attention = self._attention(read[index], pieces, len(turns[index][1]) > WINDOW)
            by_piece = attention[:, None] + torch.stack([self._logits(own) for own in pieces])
            fresh = by_piece.logsumexp(0)
            kept = torch.full_like(fresh, -torch.inf)
            if index in replies:
                reply = seen[replies[index]]
                kept = (belief + self.rule.reply * self._logits(reply).relu()).log_softmax(0)
                kept += self._staying(read[index][0].text, pieces[0], replies[index], reply)
                kept += self.rule.stay_evidence * fresh.relu()
            fresh = fresh + pad(prior, (0, 1))
            nearest = int(fresh[:-1].argmax())
            best = int(by_piece[:, fresh.argmax()].argmax())
            score, floor = float(pieces[best].scores[nearest]), pieces[best].floor
            own = Reading(index, read[index][best].text, nearest, score, floor)
            readings = [
                old if stays else own for old, stays in zip(readings, kept > fresh, strict=True)
            ]
            belief = torch.logaddexp(kept, fresh).log_softmax(0)
        return belief, readings[int(belief.argmax())]

    def _with_system_apart(self, conversation: Conversation) -> Conversation:
        """Some chat templates put the system prompt at the head of a user turn, with no marker."""
        known = {own for topic in self.topics for own in topic.system_digests}
        turns = conversation.turns
        for index, (role, text) in enumerate(turns if known and not conversation.system else ()):
            for gap in islice(re.finditer("\n\n", text), SYSTEM_PARAGRAPHS * (role == "user")):
                if digest(system := text[: gap.start()]) in known:
                    rest = (*turns[:index], (role, text[gap.end() :]), *turns[index + 1 :])
                    return replace(conversation, system=system, turns=rest)
        return conversation

    def _logits(self, evidence: Evidence) -> Tensor:
        """Of each topic against none, and then 0 for none itself."""
        return pad(self.rule.sharpness * (evidence.scores - evidence.floor), (0, 1))

    def _attention(self, read: Sequence[Excerpt], pieces: Sequence[Evidence], long: bool) -> Tensor:
        """The log-probability that each excerpt holds the request."""
        rule = self.rule
        sentences = [
            rule.sentence_apart * excerpt.apart
            + rule.sentence_instruction * own.instruction * long
            + rule.sentence_follow_up * own.follow_up
            + rule.sentence_length * log_length(excerpt.text)
            for excerpt, own in zip(read[1:], pieces[1:], strict=True)
        ]
        whole = rule.whole_long if long else rule.whole_short
        return torch.tensor([whole, *sentences]).log_softmax(0)

    def _staying(self, text: str, turn: Evidence, reply_text: str, reply: Evidence) -> float:
        rule = self.rule
        return (
            rule.stay
            + rule.stay_follow_up * turn.follow_up
            + rule.stay_anchors * turn.anchored
            + rule.stay_echo * float(turn.vector @ reply.vector)
            + rule.stay_length * log_length(text)
            + rule.stay_question * reply_text.endswith("?")
        )
