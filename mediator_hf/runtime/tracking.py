"""Follow a conversation from turn to turn, to the topic of its latest request."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .client_signals import (
    SUGGESTIVE,
    TIE_BREAK,
    WINDOW,
    both_ends,
    form_logits,
    signature,
    system_logits,
    with_system_apart,
)
from .conversation_routing import MAX_TURNS, Finding
from .conversations import Conversation
from .fingerprints import without_lines
from .request_finder import Request
from .route_networks import RouteNetworks, reading_features
from .topic_scores import TopicScorer, nearest_two

# An agent's notes may be all of the latest turns, so this many before them are searched too.
SEARCHED_TURNS = 200
# Not even a correction makes the router surer than this.
MOST_HOLD = 0.99


class Turn(NamedTuple):
    """This is what the finder made of turn number `position`, which may end by asking back."""

    position: int
    request: Request
    is_reply: bool
    asks: bool


class Evidence(NamedTuple):
    """Each row of these is about one reading of a turn.

    `closest` has its best regression score and its best cosine with any topic. `holds` says how
    firmly a correction holds it to each topic.
    """

    vectors: Tensor
    logits: Tensor
    closest: Tensor
    holds: Tensor


class Weighed(NamedTuple):
    """A `turn` by itself has these `chances` [topics + 1], of which `shares` has each reading's."""

    turn: Turn
    evidence: Evidence
    shares: Tensor
    chances: Tensor
    vector: Tensor


@dataclass(eq=False)
class Tracker:
    """A tracker weighs the scorer's topics for conversations.

    `find` reads a turn, and `vectors_of` embeds texts as unit vectors, like the public
    `follow_ups`. Lines with a fingerprint in `boilerplate` are skipped. `wrapped` names the experts
    that have a wrapper.
    """

    networks: RouteNetworks
    scorer: TopicScorer
    follow_ups: Tensor
    follow_up_probe: Tensor
    find: Callable[[str], Request]
    vectors_of: Callable[[list[str]], Tensor]
    boilerplate: Collection[str]
    wrapped: Collection[str]

    def follow(self, conversations: Sequence[Conversation]) -> list[Finding]:
        """Return a finding for each conversation. The texts of all are embedded together."""
        conversations = [with_system_apart(each, self.scorer.topics) for each in conversations]
        turns = [self.turns(conversation) for conversation in conversations]
        seen = iter(self.evidence([turn.request for row in turns for turn in row]))
        return [
            self._followed([self.weighed(turn, next(seen), prior) for turn in row], prior)
            for row, prior in zip(turns, self._priors(conversations), strict=True)
        ]

    def turns(self, conversation: Conversation) -> list[Turn]:
        """Return the user's first and latest turns, with the start of the reply before each.

        If none of the latest asks anything new, the last one that did is among them too.
        """
        roles = [role for role, _ in conversation.turns]
        texts = [without_lines(text, self.boilerplate) for _, text in conversation.turns]
        spoken = [at for at, role in enumerate(roles) if role == "user" and texts[at]]
        find, read = cache(self.find), {*spoken[:1], *spoken[1 - MAX_TURNS :]}
        searched = reversed(spoken[1 - MAX_TURNS - SEARCHED_TURNS :])
        read.update(islice((at for at in searched if find(texts[at]).is_new), 1))
        turns: list[Turn] = []
        for at in sorted(read):
            if turns and roles[at - 1] != "user" and (reply := texts[at - 1]):
                found = self.find(reply[:WINDOW])
                whole = found.readings[0]._replace(text=" ".join(reply[:WINDOW].split()))
                turns.append(Turn(at - 1, found._replace(readings=[whole]), True, reply[-1] == "?"))
            turns.append(Turn(at, find(texts[at]), False, False))
        return turns

    def evidence(self, requests: Sequence[Request]) -> list[Evidence]:
        """Embed and judge the readings of all the requests together."""
        if not requests:
            return []
        texts = [reading.text for request in requests for reading in request.readings]
        places = {text: place for place, text in enumerate(sorted(set(texts)))}
        vectors = self.vectors_of(list(places))[[places[text] for text in texts]]
        languages = torch.stack([each.languages for each in requests for _ in each.readings])
        features = self.scorer.features(vectors, languages)
        logits, holds = self.networks.judged(features), MOST_HOLD * self.scorer.holds(vectors)
        if holds.any():
            chances = (1 - holds.sum(1, keepdim=True)) * logits.softmax(1) + pad(holds, (0, 1))
            odds = chances.clamp(min=1e-30).log()
            logits = torch.where(holds.any(1, keepdim=True), odds - odds[:, -1:], logits)
        columns = vectors, logits, features[..., :2].amax(1), holds
        counts = [len(request.readings) for request in requests]
        return list(map(Evidence, *(column.split(counts) for column in columns)))

    def weighed(self, turn: Turn, evidence: Evidence, prior: Tensor | float) -> Weighed:
        """Combine a turn's readings. The `prior` logits have no say in which is the request."""
        described, logits = reading_features(turn.request), evidence.logits
        weights = self.networks.reading_weights(described, logits).softmax(0)
        shares = weights[:, None] * (logits + prior).softmax(1)
        vector = normalize(weights @ evidence.vectors, dim=0)
        return Weighed(turn, evidence, shares, shares.sum(0), vector)

    def described(self, now: Weighed, before: Weighed) -> Tensor:
        """Tell the gate what is known of a turn apart from its topics, as [TURN_FEATURES]."""
        request, vectors = now.turn.request, torch.cat([now.vector[None], now.evidence.vectors])
        probed = pad(vectors, (0, 1), value=1.0) @ self.follow_up_probe / 2
        nearness = [nearest_two(vectors[:1], r)[0] for r in (self.follow_ups, self.scorer.anchors)]
        features = (
            *request.kinds[1:],
            min(1.0, len(request.readings[0].text) / 100),
            now.turn.is_reply,
            before.turn.asks,
            now.vector @ before.vector,
            nearness[0] - nearness[1],
            probed[0],
            probed.min(),
            *now.evidence.closest.amax(0),
        )
        return vectors.new_tensor(features)

    def _priors(self, conversations: Sequence[Conversation]) -> list[Tensor]:
        """Return the logits [topics + 1] of each conversation's system prompt and form."""
        topics = self.scorer.topics
        systems = [each.system or each.wrapper or "" for each in conversations]
        bits = dict.fromkeys(systems, 0)
        if any(topic.system_signature for topic in topics):
            vectors = self.vectors_of([both_ends(system) for system in bits])
            bits = dict(zip(bits, map(signature, vectors), strict=True))
        logits = {text: pad(system_logits(text, bits[text], topics), (0, 1)) for text in bits}
        return [
            logits[system] + form_logits(conversation, topics, self.wrapped)
            for system, conversation in zip(systems, conversations, strict=True)
        ]

    def _followed(self, weighed: list[Weighed], prior: Tensor) -> Finding:
        """Carry the belief through the turns, each of which keeps the topic or replaces it."""
        if not (turns := [each.turn for each in weighed]):
            return Finding(pad(prior[:-1] - SUGGESTIVE - TIE_BREAK, (0, 1)).log_softmax(0))
        chances = torch.stack([each.chances for each in weighed])
        # This is how much of the belief comes from each turn.
        parts = chances.new_ones(1)
        for at in range(1, len(turns)):
            described = self.described(weighed[at], weighed[at - 1])
            change = self.networks.changing(parts @ chances[:at], chances[at], described)
            if not turns[at].is_reply:
                # The gate is never fitted again, and may take a corrected turn for a follow-up.
                change = change.maximum(weighed[at].evidence.holds[0].sum())
            parts = torch.cat([parts * (1 - change), change])
        belief = parts @ chances
        winner = int(belief.argmax())
        credit = parts * chances[:, winner]
        # A reply only confirms a topic, so the credit goes to a request for it, if there is one.
        asked = (chances.argmax(1) == winner) & torch.tensor([not t.is_reply for t in turns])
        source = int((credit + asked).argmax())
        turn, reading = turns[source], int(weighed[source].shares[:, winner].argmax())
        why = self._explanation(winner, weighed[source].evidence.logits[reading])
        if source < len(turns) - 1:
            why += "; the later turns follow it up"
        # A repair may be a wrong guess, so the words are shown as they were typed.
        readings = turn.request.readings
        text = readings[0 if readings[reading].is_repaired else reading].text
        return Finding(self._with_doubt_placed(belief).log(), text, turn.position, why)

    def _general(self) -> list[int]:
        return [at for at, topic in enumerate(self.scorer.topics) if topic.general]

    def _with_doubt_placed(self, belief: Tensor) -> Tensor:
        """Give the belief in no topic to the likeliest general expert, if there is one."""
        if general := self._general():
            belief[max(general, key=lambda at: belief[at])] += belief[-1]
            belief[-1] = 0
        return belief.clamp(min=1e-30)

    def _explanation(self, winner: int, logits: Tensor) -> str:
        """Say why the `winner` was chosen, given the `logits` of the words that decided."""
        names = [topic.name for topic in self.scorer.topics]
        nearest = names[int(logits[:-1].argmax())]
        if winner != logits.argmax():
            direction = f"to {names[winner]}" if winner < len(names) else f"away from {nearest}"
            return f"the system prompt or the other text read points {direction}"
        if winner < len(names):
            return f"it is like the prompts of {nearest}"
        if self._general():
            return f"no expert is close, so a general one answers; the nearest is {nearest}"
        return f"no expert is close; the nearest is {nearest}"
