"""What the default router stores: the experts' topics, in a space of sentence embeddings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .conversations import Conversation
from .fingerprints import without_lines
from .routers import Router
from .sentence_encoder import SentenceEncoder

# Maps texts to one or two pooled states of each: [texts, states, width].
Embed = Callable[[list[str]], Tensor]

RIDGE = 0.3
# Added to each variance before whitening, as a share of their mean.
WHITENING_RIDGE = 0.3


@dataclass(frozen=True)
class Rule:
    """The constants of the decision. They are saved, so that a model always routes as it did."""

    second_state: float  # the weight of a second pooled state against the first, or 0 for none
    whitening: float  # the power of its variance that each principal component is divided by
    # How far a text is moved towards its nearest anchors, and the temperature that picks those.
    smoothing: float
    anchor_temperature: float
    discriminant: float  # its weight in a score, against closeness to the centres
    rivals: float  # the weight against a topic of a text's being like the other topics too
    sharpness: float  # logits for each unit of score
    # A new topic's offset: multiples of the anchors' median closeness, of how far their 90th
    # percentile lies above that, and of the instruction probe, since any request is a little like
    # an instruction; and constants for having only a description and for being general.
    offset_median: float
    offset_spread: float
    offset_instruction: float
    offset_description: float
    offset_general: float
    # An expert is general if its prompts are less alike than this multiple of public ones. Then the
    # discriminant's weight and the floor change, since it can answer what is in doubt.
    general_kinship: float
    general_discriminant: float
    general_floor: float
    # The score that a topic must exceed: a constant, plus a multiple of the text's likeness to the
    # anchors.
    floor: float
    floor_anchors: float
    # The logit that an excerpt holds the turn's request: for the whole of a short turn or a long
    # one, and for a sentence by whether it stands apart and by the two probes.
    whole_short: float
    whole_long: float
    sentence_apart: float
    sentence_instruction: float
    sentence_follow_up: float
    # The logit that a turn only continues the last topic: a constant, plus multiples of the
    # follow-up probe, of how much nearer it is to public follow-ups than to the anchors, of its
    # likeness to the last reply, and of its own evidence for that topic.
    stay: float
    stay_follow_up: float
    stay_nearer: float
    stay_echo: float
    stay_evidence: float
    reply: float  # the weight of an earlier reply's evidence, against a user's


@dataclass(frozen=True)
class Topic:
    """One expert's part of the router. It depends only on its own prompts and on public text.

    Each of the `centres` is the mean of several prompts, and the `description` adds a last one.
    Their `lengths` make up for how much those prompts differ. The `discriminant` tells the prompts
    from public text. The `offset` puts its scores on other topics' scale. Nearly all of its
    held-out prompts beat the fallback by `usual_margin` logits. The `system_digests` are
    fingerprints of its system prompts.
    """

    name: str
    centres: Tensor
    discriminant: Tensor
    lengths: list[float]
    prompts: int = 0
    offset: float = 0.0
    usual_margin: float = 0.0
    general: bool = False
    description: str | None = None
    system_digests: list[str] = field(default_factory=list)
    system_signature: str | None = None

    def closeness(self, vectors: Tensor) -> Tensor:
        """The length of a ridge projection on the centres, so a text between two scores well."""
        centres = normalize(self.centres.float()) * torch.tensor(self.lengths)[:, None]
        products = (vectors @ centres.T).relu()
        gram = (centres @ centres.T + RIDGE * torch.eye(len(centres))) / (1 + RIDGE)
        return (torch.linalg.solve(gram, products.T).T * products).sum(1).relu().sqrt()


class TopicRouter(Router):
    """Reads with its own `encoder`, or if that is None with the centre's first `layers`.

    The `anchors` are means of public prompts, and the `follow_ups` of public follow-ups. The
    `probes` detect a follow-up and an instruction. The principal `components` of public text, with
    their `variances`, whiten a state and give a new topic its discriminant.

    Its settings add the `rule`, the `topics`, the `width` of a state, how many `anchors`,
    `follow_ups` and `components` there are, and the fingerprints of the `boilerplate` lines
    that all experts' prompts carry. Directions are stored as int8.
    """

    kind = "topic"
    mean: Tensor
    variances: Tensor
    anchors: Tensor
    follow_ups: Tensor
    components: Tensor
    probes: Tensor
    centres: Tensor
    discriminants: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        self.rule, width = Rule(**settings["rule"]), settings["width"]
        self.encoder = settings["encoder"] and SentenceEncoder(settings["encoder"])
        states = 2 if self.rule.second_state else 1
        self.allocate(mean=(states, width), variances=(settings["components"],))
        counts = {
            "anchors": settings["anchors"],
            "follow_ups": settings["follow_ups"],
            "components": settings["components"],
            "probes": 2,
            "centres": sum(len(own["lengths"]) for own in settings["topics"]),
            "discriminants": len(settings["topics"]),
        }
        for name, count in counts.items():
            self.register_buffer(name, torch.zeros(count, states * width, dtype=torch.int8))
        if len(self.topics) != len(settings["classes"]):
            raise ValueError("there must be one class for each topic")

    @property
    def topics(self) -> list[Topic]:
        saved, centres, discriminants = self.settings["topics"], self.centres, self.discriminants
        if not centres.is_meta:
            centres, discriminants = centres.cpu(), discriminants.cpu()
        parts = centres.split([len(own["lengths"]) for own in saved])
        return [
            Topic(**own, centres=part, discriminant=discriminant)
            for own, part, discriminant in zip(saved, parts, discriminants, strict=True)
        ]

    def place(self, states: Tensor) -> Tensor:
        """Unit vectors around the public mean, which puts any encoder's cosines on one scale."""
        centred = normalize(normalize(states.cpu().float(), dim=-1) - self.mean.cpu(), dim=-1)
        centred[:, 1:] *= self.rule.second_state
        return self.whitened(normalize(centred.flatten(1)), self.rule.whitening, WHITENING_RIDGE)

    def whitened(self, vectors: Tensor, power: float, ridge: float) -> Tensor:
        if not (power and len(self.components)):
            return vectors
        components, variances = directions(self.components), self.variances.cpu() + ridge
        removed = 1 - (variances[-1] / variances) ** power
        return normalize(vectors - (vectors @ components.T * removed) @ components)

    def smoothed(self, vectors: Tensor, anchors: Tensor) -> Tensor:
        """Two ways of asking for one thing move towards the same anchor, and so come closer."""
        nearest = (vectors @ anchors.T / self.rule.anchor_temperature).softmax(1)
        return normalize(vectors + self.rule.smoothing * nearest @ anchors)

    def turns(self, conversation: Conversation) -> list[tuple[str, str]]:
        boilerplate = self.settings["boilerplate"]
        return [(role, without_lines(text, boilerplate)) for role, text in conversation.turns]

    def by_member(self, belief: Tensor, members: int, fallback: int) -> Tensor:
        """Probabilities for the members. The base's topic and none count for the `fallback`."""
        pairs = zip(self.settings["topics"], self.settings["classes"], strict=True)
        owners = [fallback if topic["name"] == "base" else member for topic, member in pairs]
        classes = torch.tensor([*owners, fallback])
        return torch.zeros(members).index_add_(0, classes, belief.exp())


def directions(stored: Tensor) -> Tensor:
    return normalize(stored.cpu().float(), dim=-1)
