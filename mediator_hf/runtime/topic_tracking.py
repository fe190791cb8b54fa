"""Follow the topic of a conversation by the fixed rules of format 2's router.

Tensors shaped [topics + 1] have a last entry for "no topic", which the fallback answers.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .client_signals import (
    SUGGESTIVE,
    TIE_BREAK,
    WINDOW,
    Profile,
    both_ends,
    form_logits,
    signature,
    system_logits,
    with_system_apart,
)
from .conversation_routing import MAX_TURNS, directions
from .conversations import Conversation
from .excerpts import Excerpt, excerpts, with_repaired_copies
from .fingerprints import without_lines

RIDGE = 0.3


@dataclass(frozen=True)
class Rule:
    """These constants of the decision are saved in a model, so that it always routes as it did."""

    second_state: float  # the weight of a second pooled state against the first, or 0 for none
    whitening: float  # the power of its variance that each principal component is divided by
    smoothing: float  # how far a text is moved towards its nearest anchors
    anchor_temperature: float  # the temperature that picks those anchors
    discriminant: float  # its weight in a score, against closeness to the centroids
    rivals: float  # the weight against a topic of a text's being like the other topics too
    sharpness: float  # logits for each unit of score
    # A topic's score must exceed a constant, plus a multiple of the text's likeness to the anchors.
    floor: float
    floor_anchors: float
    # A general expert can answer what is in doubt, so it shifts `discriminant` and `floor`.
    general_discriminant: float
    general_floor: float
    # These give the logit that an excerpt holds the turn's request: for the whole of a short turn
    # or a long one, and for a sentence by whether it stands apart and by the two probes.
    whole_short: float
    whole_long: float
    sentence_apart: float
    sentence_instruction: float
    sentence_follow_up: float
    # The logit that a turn only continues the last topic is a constant, plus multiples of the
    # follow-up probe, of how much nearer it is to public follow-ups than to the anchors, of its
    # likeness to the last reply, and of its evidence for that topic.
    stay: float
    stay_follow_up: float
    stay_nearer: float
    stay_echo: float
    stay_evidence: float
    reply: float  # the weight of an earlier reply's evidence, against a user's

    def smoothed(self, vectors: Tensor, anchors: Tensor) -> Tensor:
        """Move unit vectors towards their nearest anchors, which brings rewordings together."""
        nearest = (vectors @ anchors.T / self.anchor_temperature).softmax(1)
        return normalize(vectors + self.smoothing * nearest @ anchors)


@dataclass(frozen=True)
class Topic(Profile):
    """A topic is one expert's part of the router.

    Each of the `centroids` [count, size] is the mean of several prompts, and the `description` adds
    a last one. Their `lengths` make up for how much those prompts differ. The `discriminant` [size]
    tells the prompts from public text. The `offset` puts its scores on other topics' scale.
    """

    centroids: Tensor
    discriminant: Tensor
    lengths: list[float]
    offset: float = 0.0

    def closeness(self, vectors: Tensor) -> Tensor:
        """Return the length of each vector's ridge projection on the centroids, as [vectors].

        Unlike the largest cosine, this is high for a text that lies between two centroids.
        """
        centroids = normalize(self.centroids.float()) * torch.tensor(self.lengths)[:, None]
        products = (vectors @ centroids.T).relu()
        gram = (centroids @ centroids.T + RIDGE * torch.eye(len(centroids))) / (1 + RIDGE)
        return (torch.linalg.solve(gram, products.T).T * products).sum(1).relu().sqrt()


class Reading(NamedTuple):
    """The excerpt `text` set the topic. Its `nearest` topic's `score` had to exceed the `floor`."""

    turn: int
    text: str
    nearest: Topic
    score: float
    floor: float
    is_followed_up: bool


class Evidence(NamedTuple):
    """These are the measurements of one text, whose embedding is `vector`."""

    vector: Tensor
    # These three are shaped [topics].
    closeness: Tensor
    discriminants: Tensor
    rivals: Tensor
    # These are the two probes' scores, and its likeness to public requests and follow-ups.
    follow_up: float
    instruction: float
    like_anchors: float
    like_follow_ups: float


class UserTurn(NamedTuple):
    """These texts are read for the turn at `position`. Only the first turn follows no `reply`."""

    position: int
    excerpts: list[Excerpt]
    is_long: bool
    reply: str | None


@dataclass(eq=False)
class TopicTracker:
    """A tracker weighs the topics for conversations. `TopicRouter.tracker` makes one.

    `vectors_of` embeds texts as unit vectors [texts, size], which is also the form of the
    `anchors`, `follow_ups` and `probes`. Slips are repaired to the `words`, and the lines with a
    fingerprint in `boilerplate` are skipped. `wrapped` names the experts that have a wrapper.
    """

    rule: Rule
    topics: Sequence[Topic]
    anchors: Tensor
    follow_ups: Tensor
    probes: Tensor
    vectors_of: Callable[[list[str]], Tensor]
    words: Mapping[str, int]
    boilerplate: Collection[str]
    wrapped: Collection[str]

    def __post_init__(self) -> None:
        self.offsets = torch.tensor([topic.offset for topic in self.topics])
        self.has_general = any(topic.general for topic in self.topics)
        self.has_systems = any(topic.system_signature for topic in self.topics)
        discriminants = directions(torch.stack([topic.discriminant for topic in self.topics]))
        # A text that is a little like every topic is about none, so the others' mean counts against
        # a topic. What they share with it is taken out, since alike topics must not cancel.
        others = (discriminants.sum(0) - discriminants) / max(1, len(discriminants) - 1)
        self.rivals = others - (others * discriminants).sum(1, keepdim=True) * discriminants
        self.discriminants = discriminants

    def follow(self, conversations: Sequence[Conversation]) -> list[tuple[Tensor, Reading | None]]:
        """Return each conversation's belief, as log-probabilities [topics + 1], and its reading.

        The texts of all the conversations are embedded together.
        """
        conversations = [with_system_apart(each, self.topics) for each in conversations]
        turns = [self._user_turns(conversation) for conversation in conversations]
        texts = {excerpt.text for row in turns for turn in row for excerpt in turn.excerpts}
        texts |= {turn.reply for row in turns for turn in row if turn.reply is not None}
        if self.has_systems:
            texts |= {both_ends(row.system or row.wrapper or "") for row in conversations}
        seen = self.evidence(sorted(texts))
        return [self._filter(*row, seen) for row in zip(conversations, turns, strict=True)]

    def read(self, text: str) -> list[Excerpt]:
        return with_repaired_copies(excerpts(text), self.words)

    def evidence(self, texts: list[str]) -> dict[str, Evidence]:
        """Embed the texts, and return the measurements of each."""
        if not texts:
            return {}
        vectors = self.vectors_of(texts)
        smoothed = self.rule.smoothed(vectors, self.anchors)
        columns = (
            vectors,
            torch.stack([topic.closeness(smoothed) for topic in self.topics], dim=1),
            vectors @ self.discriminants.T,
            vectors @ self.rivals.T,
            *(vectors @ self.probes.T).T.tolist(),
            (vectors @ self.anchors.T).topk(2).values.mean(1).tolist(),
            (vectors @ self.follow_ups.T).topk(2).values.mean(1).tolist(),
        )
        return {text: Evidence(*row) for text, *row in zip(texts, *columns, strict=True)}

    def _user_turns(self, conversation: Conversation) -> list[UserTurn]:
        roles = [role for role, _ in conversation.turns]
        texts = [without_lines(text, self.boilerplate) for _, text in conversation.turns]
        spoken = [at for at, role in enumerate(roles) if role == "user" and texts[at]]
        turns: list[UserTurn] = []
        for at in spoken[:1] + spoken[1:][1 - MAX_TURNS :]:
            # Of two user turns in a row, the first stands in for the reply.
            reply = both_ends(texts[at - 1]) if turns else None
            turns.append(UserTurn(at, self.read(texts[at]), len(texts[at]) > WINDOW, reply))
        return turns

    def _filter(
        self, conversation: Conversation, turns: list[UserTurn], seen: Mapping[str, Evidence]
    ) -> tuple[Tensor, Reading | None]:
        """Carry the belief through the user's turns, each of which keeps a topic or sets one."""
        system = conversation.system or conversation.wrapper or ""
        bits = signature(seen[both_ends(system)].vector) if self.has_systems else 0
        prior = system_logits(system, bits, self.topics)
        if not turns:
            return pad(prior - SUGGESTIVE - TIE_BREAK, (0, 1)).log_softmax(0), None
        prior = pad(prior, (0, 1)) + form_logits(conversation, self.topics, self.wrapped)

        fresh, sources = self._fresh(turns[0], seen)
        belief = (fresh + prior).log_softmax(0)
        for turn in turns[1:]:
            fresh, latest = self._fresh(turn, seen)
            kept = self._kept(belief, seen[turn.excerpts[0].text], seen[turn.reply or ""], fresh)
            fresh = fresh + prior
            choices = zip(sources, latest, kept > fresh, strict=True)
            sources = [old if stays else new for old, new, stays in choices]
            belief = torch.logaddexp(kept, fresh).log_softmax(0)

        winner = int(belief.argmax())
        position, text = sources[winner]
        scores, floor = self._scores(seen[text]), self._floor(seen[text])
        nearest = winner if winner < len(scores) else int(scores.argmax())
        is_followed_up = position < len(conversation.turns) - 1
        topic, score = self.topics[nearest], scores[nearest].item()
        return belief, Reading(position, text, topic, score, floor, is_followed_up)

    def _fresh(
        self, turn: UserTurn, seen: Mapping[str, Evidence]
    ) -> tuple[Tensor, list[tuple[int, str]]]:
        """Return the logits [topics + 1] of a turn by itself.

        With them comes the source of each logit: the turn's position and its strongest excerpt.
        """
        attention = [self._attention(e, seen[e.text], turn.is_long) for e in turn.excerpts]
        logits = torch.stack([self._logits(seen[excerpt.text]) for excerpt in turn.excerpts])
        weighted = torch.stack(attention)[:, None].log_softmax(0) + logits
        sources = [(turn.position, turn.excerpts[at].text) for at in weighted.argmax(0).tolist()]
        return weighted.logsumexp(0), sources

    def _kept(self, belief: Tensor, turn: Evidence, reply: Evidence, fresh: Tensor) -> Tensor:
        """Return the logits [topics + 1] that the turn only continues each topic."""
        rule = self.rule
        staying = (
            rule.stay
            + rule.stay_follow_up * turn.follow_up
            + rule.stay_nearer * (turn.like_follow_ups - turn.like_anchors)
            + rule.stay_echo * float(turn.vector @ reply.vector)
        )
        discussed = (belief + rule.reply * self._logits(reply).relu()).log_softmax(0)
        return discussed + staying + rule.stay_evidence * fresh.relu()

    def _attention(self, excerpt: Excerpt, evidence: Evidence, in_long_turn: bool) -> Tensor:
        """Return the logit that the excerpt holds its turn's request."""
        rule = self.rule
        if excerpt.whole:
            return torch.as_tensor(rule.whole_long if in_long_turn else rule.whole_short)
        logit = rule.sentence_apart if excerpt.apart else 0.0
        if in_long_turn:
            logit = logit + rule.sentence_instruction * evidence.instruction
        return torch.as_tensor(logit + rule.sentence_follow_up * evidence.follow_up)

    def _logits(self, evidence: Evidence) -> Tensor:
        """Return each topic's log-odds against no topic, and then 0 for that, as [topics + 1]."""
        return pad(self.rule.sharpness * (self._scores(evidence) - self._floor(evidence)), (0, 1))

    def _scores(self, evidence: Evidence) -> Tensor:
        """Return how well a text fits each topic, as [topics]."""
        rule = self.rule
        weight = rule.discriminant + (rule.general_discriminant if self.has_general else 0.0)
        linear = weight * evidence.discriminants - rule.rivals * evidence.rivals
        return evidence.closeness + linear - self.offsets

    def _floor(self, evidence: Evidence) -> float:
        """Return the score that a topic must exceed for this text."""
        rule = self.rule
        general = rule.general_floor if self.has_general else 0.0
        # The topics share one prior, since one of many is often close by chance.
        crowding = math.log(len(self.topics)) / rule.sharpness
        return rule.floor + rule.floor_anchors * evidence.like_anchors + general + crowding
