"""The default router compares a conversation with each expert's topic, by sentence embeddings."""

import importlib
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from .configuration_mediator import MediatorConfig
from .conversations import ConversationReader, Prompt
from .excerpts import known_words
from .routers import Router, fallback_name, in_batches
from .routes import Reason, Route, row_weights
from .topic_tracking import Reading, Rule, Topic, TopicTracker, directions

# Such a function maps texts to one or two pooled states of each, shaped [texts, states, width].
Embed = Callable[[list[str]], Tensor]

# The topic of this name is fitted on prompts that should go to the fallback.
BASE_TOPIC = "base"
# This is added to each variance before whitening, as a share of their mean.
WHITENING_RIDGE = 0.3
# A smaller share of a blend changes an answer without making it that expert's.
SMALLEST_SHARE = 0.3


class TopicRouter(Router):
    """This router reads with its `encoder`, or with the centre's first layers if it has none.

    Its directions are stored as int8 rows. The `anchors` are means of public prompts, and the
    `follow_ups` are means of public follow-ups. The two `probes` detect a follow-up and an
    instruction. The principal `components` of public text, with their `variances`, whiten a state.
    `centres` holds each topic's centroids in turn, and `discriminants` has a row for each topic.
    """

    kind = "topic"
    reads_text = True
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
        self.rule = Rule(*(settings["rule"][constant.name] for constant in fields(Rule)))
        self.encoder: Any = None
        if settings["encoder"]:
            # It is imported by name, so that only a repository with an encoder holds its code.
            module = importlib.import_module(".sentence_encoder", __package__)
            self.encoder = module.SentenceEncoder(settings["encoder"])
        # Slips of spelling are repaired to these words.
        self.words: dict[str, int] = {}
        states = 2 if self.rule.second_state else 1
        self.allocate(mean=(states, settings["width"]), variances=(settings["components"],))
        size = states * settings["width"]
        self.allocate(
            torch.int8,
            anchors=(settings["anchors"], size),
            follow_ups=(settings["follow_ups"], size),
            components=(settings["components"], size),
            probes=(2, size),
            centres=(sum(len(topic["lengths"]) for topic in settings["topics"]), size),
            discriminants=(len(settings["topics"]), size),
        )

    @property
    def topics(self) -> list[Topic]:
        """The topics of the settings, each with its rows of the buffers."""
        saved = self.settings["topics"]
        centroids = self.centres.cpu().split([len(topic["lengths"]) for topic in saved])
        return [
            Topic(**topic, centroids=rows, discriminant=discriminant)
            for topic, rows, discriminant in zip(
                saved, centroids, self.discriminants.cpu(), strict=True
            )
        ]

    @property
    def experts(self) -> list[str]:
        return [topic["name"] for topic in self.settings["topics"] if topic["name"] != BASE_TOPIC]

    def set_tokenizer(self, tokenizer: Any) -> None:
        # Spelling is repaired only for a sentence encoder, which knows few misspelt words.
        if self.encoder is not None:
            self.words = known_words(tokenizer.get_vocab(), self.encoder.tokenizer.get_vocab())

    def prepare(self, config: MediatorConfig) -> None:
        if self.encoder is not None:
            self.encoder.prepare(config.fast_kernels)

    @torch.no_grad()
    def route(
        self,
        prompts: Sequence[Prompt],
        backbone: PreTrainedModel,
        config: MediatorConfig,
        reader: ConversationReader | None,
        device: torch.device,
    ) -> Route:
        assert reader is not None
        config.check_settings()
        conversations = [reader.content(reader.read(prompt)) for prompt in prompts]
        wrapped = [e.name for e in config.experts if e.prompt_form and e.prompt_form["wrapper"]]
        # Entering a device slows every operation down, so it is done only if need be.
        on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with on_cpu, torch.autocast("cpu", enabled=False):
            if self.encoder is not None:
                embed: Embed = partial(self.encoder, fast_kernels=config.fast_kernels)
                batches = [conversations]
            else:
                embed = partial(self.centre_states, backbone, reader.tokenizer, device)
                # The centre may compute in 16 bits, where neighbours could move a route.
                batches = [[conversation] for conversation in conversations]
            tracker = self.tracker(self.topics, embed, wrapped)
            rows = [
                self._decide(tracker.topics, belief, reading, config)
                for batch in batches
                for belief, reading in tracker.follow(batch)
            ]
            weights, probabilities, reasons = zip(*rows, strict=True)
            names = config.expert_names
            leads = [names.index(reason.leader) for reason in reasons]
            return Route(names, torch.stack(weights), leads, torch.stack(probabilities), reasons)

    def centre_states(
        self, backbone: PreTrainedModel, tokenizer: Any, device: torch.device, texts: list[str]
    ) -> Tensor:
        """Return the sum of each text's normalised states in the centre, as [texts, 1, hidden]."""
        lead, window = self.settings["lead"], self.settings["window"]

        def pooled(ids: Tensor, mask: Tensor) -> Tensor:
            # A few tokens have states that are many times larger than the rest.
            states = normalize(self.states(backbone, ids.to(device)).float().cpu(), dim=-1)
            mask[:, : len(lead)] = False
            return (states * mask[..., None]).sum(1, keepdim=True)

        encoded = tokenizer([" " + text for text in texts], add_special_tokens=False)["input_ids"]
        return in_batches(pooled, [lead + ids[:window] for ids in encoded])

    def place(self, states: Tensor) -> Tensor:
        """Turn states [texts, states, width] into unit vectors [texts, states * width].

        They are centred on the public mean, which puts any encoder's cosines on one scale.
        """
        centred = normalize(normalize(states.cpu().float(), dim=-1) - self.mean.cpu(), dim=-1)
        centred[:, 1:] *= self.rule.second_state
        return self.whitened(normalize(centred.flatten(1)), self.rule.whitening, WHITENING_RIDGE)

    def whitened(self, vectors: Tensor, power: float, ridge: float) -> Tensor:
        """Divide each principal component by that `power` of its variance, and normalise."""
        if not (power and len(self.components)):
            return vectors
        components, variances = directions(self.components), self.variances.cpu() + ridge
        removed = 1 - (variances[-1] / variances) ** power
        return normalize(vectors - (vectors @ components.T * removed) @ components)

    def tracker(self, topics: list[Topic], embed: Embed, wrapped: Collection[str]) -> TopicTracker:
        """Return a tracker of `topics`. The experts named in `wrapped` have a wrapper."""
        return TopicTracker(
            rule=self.rule,
            topics=topics,
            anchors=directions(self.anchors),
            follow_ups=directions(self.follow_ups),
            probes=directions(self.probes),
            vectors_of=lambda texts: self.place(embed(texts)),
            words=self.words,
            boilerplate=self.settings["boilerplate"],
            wrapped=wrapped,
        )

    def probabilities(self, belief: Tensor, names: list[str], fallback: str) -> Tensor:
        """Turn a tracker's belief [topics + 1] into a probability for each of the experts `names`.

        Both the base's topic and the belief in no topic count for the `fallback`.
        """
        owners = [*(topic["name"] for topic in self.settings["topics"]), BASE_TOPIC]
        columns = [names.index(fallback if name == BASE_TOPIC else name) for name in owners]
        return torch.zeros(len(names)).index_add_(0, torch.tensor(columns), belief.exp())

    def _decide(
        self,
        topics: Sequence[Topic],
        belief: Tensor,
        reading: Reading | None,
        config: MediatorConfig,
    ) -> tuple[Tensor, Tensor, Reason]:
        """Return one conversation's weights [experts], its probabilities, and the reason."""
        names, fallback = config.expert_names, fallback_name(config)
        probabilities = self.probabilities(belief, names, fallback)
        leader = names[int(probabilities.argmax())]
        weights = torch.tensor(row_weights(config.fallback_blend or fallback, names))
        if leader != fallback:
            logits = probabilities.log()
            fallback_logit = float(logits[names.index(fallback)])
            logits[names.index(fallback)] = -torch.inf
            chosen = blend(logits, fallback_logit, config.top_k, config.temperature)
            if config.top_k > 1:
                [usual] = (topic.usual_margin for topic in topics if topic.name == leader)
                margin = float(logits.max() - fallback_logit)
                chosen = blend_towards_fallback(chosen, weights, margin, usual)
            weights = chosen
        winner = [*topics, None][int(belief.argmax())]
        by_its_topic = winner is not None and winner.name == leader != BASE_TOPIC
        reason = Reason(
            leader=leader,
            read=reading.text if reading else "",
            turn=reading.turn if reading else -1,
            fell_back=leader == fallback and not by_its_topic,
            why=explanation(reading, winner) if reading else "the user has said nothing",
        )
        return weights, probabilities, reason


def blend(logits: Tensor, fallback_logit: float, top_k: int, temperature: float) -> Tensor:
    """Return weights [experts] for the best experts. Any that the fallback beats is left out."""
    top = logits.topk(min(top_k, len(logits)))
    shares = ((top.values.double() - top.values[0]) / temperature).softmax(0).float()
    least = SMALLEST_SHARE * 2 / max(2, top_k)
    shares[1:] *= (shares[1:] >= least) & (top.values[1:] > fallback_logit)
    return torch.zeros_like(logits).scatter(0, top.indices, shares / shares.sum())


def blend_towards_fallback(
    weights: Tensor, fallback_blend: Tensor, margin: float, usual_margin: float
) -> Tensor:
    """Move the weights towards the fallback's blend if the leader's `margin` is unusually small.

    The prompt may be from a task that no expert knows, where the blend does better than any one.
    """
    if margin >= usual_margin or fallback_blend[weights.argmax()] < fallback_blend.max():
        return weights
    return torch.lerp(fallback_blend, weights, margin / usual_margin)


def explanation(reading: Reading, winner: Topic | None) -> str:
    """Say why the `winner`, or no topic, was chosen."""
    name, is_close = reading.nearest.name, reading.score >= reading.floor
    figures = f"{reading.score:.2f} where {reading.floor:.2f} is needed"
    if winner is None and is_close:
        why = f"the system prompt or the other text read points away from {name}"
    elif winner is None:
        why = f"no expert is close; the nearest is {name}, with {figures}"
    elif is_close:
        why = f"it is like the prompts of {name}, with {figures}"
    elif winner.general:
        why = f"no other expert is close enough, and {name} is a general one"
    else:
        why = f"the system prompt or the other text read points to {name}"
    return f"{why}; the later turns follow it up" if reading.is_followed_up else why
