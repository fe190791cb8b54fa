"""The default router: it follows the topic of a conversation in a space of sentence embeddings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .conversations import Conversation
from .excerpts import digest, excerpts, stand_apart, without_lines
from .routers import Router
from .sentence_encoder import SentenceEncoder

# Maps texts to two pooled states of each: [texts, 2, width].
Embed = Callable[[list[str]], Tensor]

# User turns read: the first, and the latest ones.
MAX_TURNS = 12
RIDGE = 0.5
SIGNATURE_BITS = 128
# Logits that a system prompt adds: when it rules an expert in or out, when only one expert has
# any, and between otherwise equal experts.
DECISIVE, SUGGESTIVE, TIE_BREAK = 20.0, 8.0, 2.0
# Two system prompts are alike if at most this share of their signatures' bits differ.
ALIKE, LOGITS_PER_DISTANCE = 0.25, 40.0
# A smaller share of a blend changes an answer without making it that expert's.
SMALLEST_SHARE = 0.3


@dataclass(frozen=True)
class Rule:
    """The constants of the decision. They are saved, so that a model always routes as it did."""

    second_state: float  # the weight of the second pooled state against the first
    sharpness: float  # logits for each unit of score
    # The score that an expert must exceed: a constant, plus multiples of the expert's pull on
    # everyday prompts and of the turn's likeness to them.
    floor: float
    floor_spread: float
    floor_everyday: float
    lowest_floor: float
    # The logit that a turn only continues the last topic: a constant, plus multiples of its
    # likeness to stock follow-ups, to everyday prompts and to the last reply, and of its length.
    stay: float
    stay_follow_up: float
    stay_everyday: float
    stay_echo: float
    stay_length: float
    # A line that stands apart from a document outranks it, once its score is this clear.
    clear: float
    instruction_gain: float


@dataclass(frozen=True)
class Topic:
    """One expert's part of the router. It depends only on its own prompts and on public text.

    Each of the `centres` is the mean of several prompts, and the `description` adds a last one.
    `offset` is the median closeness of everyday prompts, and `spread` how far their 90th percentile
    lies above that. `gain` scales its scores against other topics'.
    """

    name: str
    centres: Tensor
    offset: float
    spread: float
    gain: float = 1.0
    general: bool = False
    description: str | None = None
    system_digests: list[str] = field(default_factory=list)
    system_signature: str | None = None


class Reading(NamedTuple):
    """The excerpt that set the topic, its `nearest` topic's `score`, and the `floor` to exceed."""

    turn: int
    text: str
    nearest: int
    score: float
    floor: float


def closeness(vectors: Tensor, centres: Tensor) -> Tensor:
    """The length of each ridge projection on the centres, so a text between two scores well too."""
    centres = normalize(centres.float())
    cosines = (vectors @ centres.T).relu()
    gram = (centres @ centres.T + RIDGE * torch.eye(len(centres))) / (1 + RIDGE)
    return (torch.linalg.solve(gram, cosines.T).T * cosines).sum(1).relu().sqrt()


def likeness(vector: Tensor, directions: Tensor) -> float:
    """The mean cosine with the three nearest directions."""
    return float((normalize(directions.cpu().float()) @ vector).topk(3).values.mean())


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


def blend(logits: Tensor, fallback_logit: Tensor, top_k: int, temperature: float) -> Tensor:
    """Weights for the best experts. One that the fallback beats has no part in them."""
    top = logits.topk(min(top_k, len(logits)))
    shares = ((top.values.double() - top.values[0]) / temperature).softmax(0).float()
    least = SMALLEST_SHARE * 2 / max(2, top_k)
    shares[1:] *= (shares[1:] >= least) & (top.values[1:] > fallback_logit)
    return torch.zeros_like(logits).scatter(0, top.indices, shares / shares.sum())


class TopicRouter(Router):
    """Reads with its own `encoder`, or if that is None with the centre's first `layers`.

    Its settings add the `rule`, the `topics` with the number of centres of each, the `width` of a
    state, how many `everyday` and `follow_ups` directions there are, and the digests of the
    `boilerplate` lines that all experts' prompts carry. Directions are stored as int8.
    """

    kind = "topic"
    mean: Tensor
    everyday: Tensor
    follow_ups: Tensor
    centres: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        self.rule, width = Rule(**settings["rule"]), settings["width"]
        self.encoder = settings["encoder"] and SentenceEncoder(settings["encoder"])
        self.allocate(mean=(2, width))
        counts = {name: settings[name] for name in ("everyday", "follow_ups")}
        counts["centres"] = sum(own["centres"] for own in settings["topics"])
        for name, count in counts.items():
            self.register_buffer(name, torch.zeros(count, 2 * width, dtype=torch.int8))
        if len(self.topics) != len(settings["classes"]):
            raise ValueError("there must be one class for each topic")

    @property
    def topics(self) -> list[Topic]:
        saved = self.settings["topics"]
        parts = self.centres.split([own["centres"] for own in saved])
        parts = parts if self.centres.is_meta else tuple(part.cpu() for part in parts)
        return [Topic(**own | {"centres": part}) for own, part in zip(saved, parts, strict=True)]

    def place(self, states: Tensor) -> Tensor:
        """Unit vectors around the everyday mean, which puts any encoder's cosines on one scale."""
        centred = normalize(normalize(states.cpu().float(), dim=-1) - self.mean.cpu(), dim=-1)
        return normalize(torch.cat([centred[:, 0], self.rule.second_state * centred[:, 1]], dim=1))

    def turns(self, conversation: Conversation) -> list[tuple[str, str]]:
        boilerplate = self.settings["boilerplate"]
        return [(role, without_lines(text, boilerplate)) for role, text in conversation.turns]

    def follow(
        self,
        conversation: Conversation,
        topics: Sequence[Topic],
        embed: Embed,
        words: Mapping[str, int],
    ) -> tuple[Tensor, Reading | None]:
        """Log-probabilities of the topics and then of none, by filtering over the user's turns."""
        rule, turns = self.rule, self.turns(conversation)
        spoken = [index for index, (role, text) in enumerate(turns) if role == "user" and text]
        spoken = spoken[:1] + spoken[1:][1 - MAX_TURNS :]
        read = {index: excerpts(turns[index][1], words) for index in spoken}
        replies = {index: excerpts(turns[index - 1][1], words)[0] for index in spoken[1:]}
        system = conversation.system or conversation.wrapper or ""
        told = excerpts(system, words)[:1] if any(own.system_signature for own in topics) else []
        texts = sorted({*told, *replies.values(), *(own for i in spoken for own in read[i])})
        vectors = dict(zip(texts, self.place(embed(texts)), strict=True)) if texts else {}
        prior = system_logits(system, signature(vectors[told[0]]) if told else 0, topics)
        belief = pad(prior - SUGGESTIVE - TIE_BREAK, (0, 1)).log_softmax(0)
        readings: list[Reading | None] = [None] * len(belief)
        for index in spoken:
            seen = torch.stack([vectors[text] for text in read[index]])
            everyday = likeness(seen[0], self.everyday)
            scores, best = self._scores(seen, turns[index][1], topics)
            nearest = int((rule.sharpness * scores + prior).argmax())
            floor = rule.floor + rule.floor_spread * topics[nearest].spread
            floor = max(floor + rule.floor_everyday * everyday, rule.lowest_floor)
            floor *= topics[nearest].gain
            fresh = pad(rule.sharpness * (scores - floor) + prior, (0, 1))
            kept = torch.full_like(fresh, -torch.inf)
            if index != spoken[0]:
                echo = float(seen[0] @ vectors[replies[index]])
                kept = belief + self._staying(seen[0], len(read[index][0]), everyday, echo)
            own = Reading(index, read[index][best[nearest]], nearest, float(scores[nearest]), floor)
            readings = [
                old if stays else own for old, stays in zip(readings, kept > fresh, strict=True)
            ]
            belief = torch.logaddexp(kept, fresh).log_softmax(0)
        return belief, readings[int(belief.argmax())]

    def _scores(self, seen: Tensor, text: str, topics: Sequence[Topic]) -> tuple[Tensor, Tensor]:
        """Each topic's score for one turn, and the excerpt that gives it."""
        scores = torch.stack([closeness(seen, own.centres) - own.offset for own in topics], dim=1)
        apart = torch.tensor(stand_apart(text)[: len(seen)])[:, None]
        scores = scores + self.rule.instruction_gain * apart * (scores - self.rule.clear).relu()
        best = scores.max(0)
        return best.values * torch.tensor([own.gain for own in topics]), best.indices

    def _staying(self, vector: Tensor, characters: int, everyday: float, echo: float) -> float:
        rule = self.rule
        return (
            rule.stay
            + rule.stay_follow_up * likeness(vector, self.follow_ups)
            + rule.stay_everyday * everyday
            + rule.stay_echo * echo
            + rule.stay_length * math.log(min(max(characters, 5), 150) / 37)
        )

    def by_member(self, belief: Tensor, members: int, fallback: int) -> Tensor:
        """Probabilities for the members, where having no topic counts for the fallback."""
        classes = torch.tensor([*self.settings["classes"], fallback])
        return torch.zeros(members).index_add_(0, classes, belief.exp())
