"""The mlp and gaussian routers both classify the centre's states of a prompt's last tokens."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .configuration_mediator import MediatorConfig
from .conversations import ConversationReader, Prompt
from .errors import RouteError
from .routers import Router
from .routes import Route, row_weights


class Frame(TypedDict):
    """A frame lists the runs of tokens that may come just before a user's words, and after them."""

    openings: list[list[int]]
    closings: list[list[int]]


def occurrences(tokens: list[int], run: list[int]) -> list[int]:
    """Return each position at which the run starts."""
    return [
        start
        for start, token in enumerate(tokens)
        if token == run[0] and tokens[start : start + len(run)] == run
    ]


def inside(tokens: list[int], frame: Frame) -> list[int]:
    """Return the tokens between the frame's last opening and the next closing."""
    ends = [start + len(run) for run in frame["openings"] for start in occurrences(tokens, run)]
    tail = tokens[max(ends, default=0) :]
    closings = [start for run in frame["closings"] for start in occurrences(tail, run)]
    # With no opening to mark the last turn, only the last closing is sure to follow it.
    stop = min(closings, default=None) if ends else max(closings, default=None)
    return tail[:stop]


def top_k_blend(logits: Tensor, top_k: int, temperature: float) -> Tensor:
    """Return softmax(logits / temperature) over the top K of the last axis, and zero elsewhere."""
    top = logits.double().topk(min(top_k, logits.shape[-1]))
    shares = ((top.values - top.values[..., :1]) / temperature).softmax(-1)
    return torch.zeros_like(logits).scatter(-1, top.indices, shares.to(logits.dtype))


class TokenRouter(Router):
    """This router reads token ids alone, and has one class for each of its `experts`.

    It strips the `frames` and the `padding` from a prompt, keeps the last `window` tokens, puts the
    `lead` tokens first, and runs the centre's first `layers`. These are the keys of its settings.
    """

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        self.frames = settings["frames"]

    def pool(self, states: Tensor) -> Tensor:
        """Return one prompt's features [hidden], given its states [tokens, hidden]."""
        raise NotImplementedError

    def decide(
        self, features: Tensor, names: list[str], fallback: str, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return weights and probabilities [rows, len(names)] for the features [rows, hidden]."""
        raise NotImplementedError

    def by_expert(self, by_class: Tensor, names: list[str], absent: float = 0.0) -> Tensor:
        """Turn [rows, classes] into [rows, len(names)]. An expert with no class gets `absent`."""
        spread = by_class.new_full((len(by_class), len(names)), absent)
        spread[:, [names.index(name) for name in self.experts]] = by_class
        return spread

    def tokens(self, ids: list[int]) -> list[int]:
        """Return the ids to run for a prompt, which are none if it is all frames and padding."""
        for frame in self.frames:
            ids = inside(ids, frame)
        kept = [index for index, token in enumerate(ids) if token not in self.settings["padding"]]
        if not kept:
            return []
        return self.settings["lead"] + ids[kept[0] : kept[-1] + 1][-self.settings["window"] :]

    def prepare(self, config: MediatorConfig) -> None:
        if config.fallback_blend:
            raise RouteError("This model's router cannot use fallback_blend. Run `mediator refit`.")

    @torch.no_grad()
    def route(
        self,
        prompts: Sequence[Prompt],
        backbone: PreTrainedModel,
        config: MediatorConfig,
        reader: ConversationReader | None,
        device: torch.device,
    ) -> Route:
        config.check_settings()
        self.prepare(config)
        names = config.expert_names
        weights = torch.tensor(row_weights(config.fallback, names)).repeat(len(prompts), 1)
        probabilities = weights.clone()
        # Rows are run one at a time, so that neither padding nor neighbours can move a route.
        for row, prompt in enumerate(prompts):
            if tokens := self.tokens(prompt.ids):
                [states] = self.states(backbone, torch.tensor([tokens], device=device))
                weights[row], probabilities[row] = self.decide(
                    self.pool(states)[None],
                    names,
                    config.fallback,
                    config.top_k,
                    config.temperature,
                )
        leads = weights.argmax(1).tolist()
        return Route(names, weights, leads, probabilities, topics=[names[lead] for lead in leads])
