"""Routers that read a conversation's words share how they embed text and how they blend experts."""

import importlib
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from .configuration_mediator import MediatorConfig
from .conversations import Conversation, ConversationReader, Prompt
from .routers import Router, fallback_name, in_batches
from .routes import Reason, Route, row_weights
from .spelling import known_words
from .wording import BASE_NAME

# Such a function maps texts to one or two pooled states of each, shaped [texts, states, width].
Embed = Callable[[list[str]], Tensor]

# This is added to each variance before whitening, as a share of their mean.
WHITENING_RIDGE = 0.3
# A smaller share of a blend changes an answer without making it that expert's.
SMALLEST_SHARE = 0.3
# This many user turns are read: the first, and the latest ones.
MAX_TURNS = 12


class Finding(NamedTuple):
    """A router's `belief` is log-probabilities [topics + 1], of which the last is for no topic.

    The `text` of turn number `turn` decided it, for the reason `why`.
    """

    belief: Tensor
    text: str = ""
    turn: int = -1
    why: str = "the user has said nothing"


def directions(stored: Tensor) -> Tensor:
    """Return stored int8 rows as unit vectors on the CPU."""
    return normalize(stored.cpu().float(), dim=-1)


class ConversationRouter(Router):
    """Such a router reads with its `encoder`, or with the centre's first layers if it has none.

    Directions are stored as int8 rows. The `anchors` are means of public prompts, and the
    `follow_ups` are means of public follow-ups. The principal `components` of public text, with
    their `variances`, whiten a state by the power `whitening`. A second pooled state has the weight
    `second_state` against the first.
    """

    reads_text = True
    mean: Tensor
    variances: Tensor
    anchors: Tensor
    follow_ups: Tensor
    components: Tensor

    def __init__(
        self, settings: dict[str, Any], hidden_size: int, second_state: float, whitening: float
    ) -> None:
        super().__init__(settings, hidden_size)
        self.second_state, self.whitening = second_state, whitening
        self.encoder: Any = None
        if settings["encoder"]:
            # It is imported by name, so that only a repository with an encoder holds its code.
            module = importlib.import_module(".sentence_encoder", __package__)
            self.encoder = module.SentenceEncoder(settings["encoder"])
        # Slips of spelling are repaired to these words.
        self.words: dict[str, int] = {}
        states = 2 if second_state else 1
        self.allocate(mean=(states, settings["width"]), variances=(settings["components"],))
        self.size = size = states * settings["width"]
        self.allocate(
            torch.int8,
            anchors=(settings["anchors"], size),
            follow_ups=(settings["follow_ups"], size),
            components=(settings["components"], size),
        )

    def follow(
        self, conversations: Sequence[Conversation], embed: Embed, wrapped: Collection[str]
    ) -> list[Finding]:
        """Weigh the topics for each conversation. The experts named in `wrapped` have a wrapper."""
        raise NotImplementedError

    @property
    def experts(self) -> list[str]:
        return [topic["name"] for topic in self.settings["topics"] if topic["name"] != BASE_NAME]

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
            findings = [each for batch in batches for each in self.follow(batch, embed, wrapped)]
            rows = [self._decide(finding, config) for finding in findings]
            weights, probabilities, reasons = zip(*rows, strict=True)
            names, topics = config.expert_names, [reason.leader for reason in reasons]
            leads = [names.index(topic if topic in names else config.fallback) for topic in topics]
            return Route(
                names,
                torch.stack(weights),
                leads,
                torch.stack(probabilities),
                reasons,
                topics,
                config.new_topics,
            )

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
        units = normalize(states[:, : len(self.mean)].cpu().float(), dim=-1)
        centred = normalize(units - self.mean.cpu(), dim=-1)
        centred[:, 1:] *= self.second_state
        vectors = normalize(centred.flatten(1))
        if not (self.whitening and len(self.components)):
            return vectors
        components, variances = directions(self.components), self.variances.cpu() + WHITENING_RIDGE
        removed = 1 - (variances[-1] / variances) ** self.whitening
        return normalize(vectors - (vectors @ components.T * removed) @ components)

    def _decide(self, finding: Finding, config: MediatorConfig) -> tuple[Tensor, Tensor, Reason]:
        """Return one conversation's weights [experts], probabilities [topics] and reason.

        A new topic has no expert to weigh, so the fallback holds the place of its mix.
        """
        names, fallback, topics = (
            config.expert_names,
            fallback_name(config),
            self.settings["topics"],
        )
        owners = [topic["name"] for topic in topics]
        probabilities = expert_probabilities(finding.belief, owners, config.topic_names, fallback)
        leader = config.topic_names[int(probabilities.argmax())]
        weights = probabilities.new_tensor(row_weights(config.fallback_blend or fallback, names))
        if leader != fallback and leader in names:
            logits = probabilities[: len(names)].log()
            fallback_logit = float(logits[names.index(fallback)])
            logits[names.index(fallback)] = -torch.inf
            chosen = blend(logits, fallback_logit, config.top_k, config.temperature)
            if config.top_k > 1:
                [usual] = (topic["usual_margin"] for topic in topics if topic["name"] == leader)
                margin = float(logits.max() - fallback_logit)
                chosen = blend_towards_fallback(chosen, weights, margin, usual)
            weights = chosen
        winner = [*owners, BASE_NAME][int(finding.belief.argmax())]
        fell_back = leader == fallback and not winner == leader != BASE_NAME
        reason = Reason(leader, finding.text, finding.turn, fell_back, finding.why)
        return weights, probabilities, reason


def expert_probabilities(
    beliefs: Tensor, topics: Sequence[str], names: list[str], fallback: str
) -> Tensor:
    """Turn beliefs [..., topics + 1] into a probability for each of the experts `names`.

    Both the base's topic and the belief in no topic count for the `fallback`.
    """
    places = {name: place for place, name in enumerate(names)}
    columns = [places[fallback if name == BASE_NAME else name] for name in (*topics, BASE_NAME)]
    blank = torch.zeros(*beliefs.shape[:-1], len(names), dtype=torch.float32)
    return blank.index_add_(-1, torch.tensor(columns), beliefs.float().exp())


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
