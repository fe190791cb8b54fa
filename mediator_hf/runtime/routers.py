"""The routers, which turn a prompt into weights over the experts."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize
from transformers import PreTrainedModel

from .deltas import KeepDtype
from .routes import top_k_blend

EXIT_AFTER: ContextVar[nn.Module | None] = ContextVar("mediator_exit_after", default=None)


class Reached(Exception):
    """Carries the hidden states out of the forward pass."""


def decoder_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The name and contents of the list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [own for own in model.named_modules() if isinstance(own[1], nn.ModuleList)]
    if not (lists := [own for own in lists if len(own[1]) == count] or lists):
        raise LookupError(f"{type(model).__name__} has no list of decoder layers")

    # A tower's list is nested further, and some models keep a list for each part of a layer.
    def rank(own: tuple[str, nn.ModuleList]) -> tuple[int, int]:
        return -own[0].count("."), sum(weight.numel() for weight in own[1].parameters())

    return max(lists, key=rank)


def exit_if_asked(layer: nn.Module, args: Any, output: Any) -> None:
    if EXIT_AFTER.get() is layer:
        raise Reached(output if isinstance(output, Tensor) else output[0])


def allow_exit(model: PreTrainedModel, layers: int) -> nn.Module:
    """Prepare to stop after the first `layers` layers, and return the last of them."""
    layer = decoder_layers(model)[1][layers - 1]
    layer.register_forward_hook(exit_if_asked)
    return layer


def states_after(model: PreTrainedModel, layer: nn.Module, input_ids: Tensor) -> Tensor:
    """[batch, tokens, hidden]. Padding on the right is harmless, since attention is causal."""
    states, (batch, tokens) = _output_of(model, layer, input_ids), input_ids.shape
    if states.ndim == 3:
        # A model may put learned tokens before the prompt, or carry several streams side by side.
        states, hidden = states[:, -tokens:], model.config.get_text_config().hidden_size
        return states if states.shape[-1] == hidden else states.unflatten(-1, (-1, hidden)).mean(2)
    # Others have an axis for their streams, which is the first or the third.
    if states.shape[:2] == states.shape[1:3]:
        return states_after(model, layer, input_ids.repeat(2, 1))[:batch]
    return states.mean(2 if states.shape[:2] == (batch, tokens) else 0)


def _output_of(model: PreTrainedModel, layer: nn.Module, input_ids: Tensor) -> Tensor:
    token = EXIT_AFTER.set(layer)
    try:
        model(input_ids=input_ids, use_cache=False)
    except Reached as reached:
        return reached.args[0]
    finally:
        EXIT_AFTER.reset(token)
    raise LookupError(f"{type(model).__name__} never ran the router's layer")


class Frame(TypedDict):
    """The token runs that may come just before a user's words, and just after them."""

    openings: list[list[int]]
    closings: list[list[int]]


def occurrences(tokens: list[int], run: list[int]) -> list[int]:
    return [
        start
        for start, token in enumerate(tokens)
        if token == run[0] and tokens[start : start + len(run)] == run
    ]


def inside(tokens: list[int], frame: Frame) -> list[int]:
    """What follows the last opening, up to the next closing."""
    ends = [start + len(run) for run in frame["openings"] for start in occurrences(tokens, run)]
    tail = tokens[max(ends, default=0) :]
    closings = [start for run in frame["closings"] for start in occurrences(tail, run)]
    # With no opening to mark the last turn, only the last closing is sure to follow it.
    stop = min(closings, default=None) if ends else max(closings, default=None)
    return tail[:stop]


def content(tokens: list[int], frames: Sequence[Frame], padding: Sequence[int]) -> list[int]:
    """Strip the frames, outermost first, and any padding left at either end."""
    for frame in frames:
        tokens = inside(tokens, frame)
    kept = [index for index, token in enumerate(tokens) if token not in padding]
    return tokens[kept[0] : kept[-1] + 1] if kept else []


class Router(KeepDtype):
    """Classifies a prompt by the centre's hidden states after a few layers.

    `settings` is the config's `router` entry: the `kind`; how many `layers` to run; the `window` of
    last tokens to read; the `frames` and `padding` to strip; the tokens to `lead` with; and the
    indices of the experts that are its `classes`.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type["Router"]]] = {}

    def __init_subclass__(cls) -> None:
        Router.kinds[cls.kind] = cls

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__()
        self.settings = settings

    def allocate(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def tokens(self, prompt: list[int]) -> list[int]:
        """The ids to run for a prompt; none if it has no content."""
        settings = self.settings
        words = content(prompt, settings["frames"], settings["padding"])[-settings["window"] :]
        return settings["lead"] + words if words else []

    def pool(self, states: Tensor) -> Tensor:
        """One prompt's features from its hidden states [tokens, hidden]."""
        raise NotImplementedError

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Weights and probabilities [batch, experts]. `fallback` is one-hot over the experts."""
        raise NotImplementedError

    def spread(self, by_class: Tensor, fallback: Tensor, absent: float = 0.0) -> Tensor:
        """Put columns by class into columns by expert."""
        by_expert = by_class.new_full((len(by_class), len(fallback)), absent)
        by_expert[:, self.settings["classes"]] = by_class
        return by_expert


class MlpRouter(Router):
    """Its settings add the head's `width`, and the `confidence` under which it falls back."""

    kind = "mlp"
    hidden_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        width, classes = settings["width"], len(settings["classes"])
        self.confidence = float(settings["confidence"])
        self.allocate(
            hidden_weight=(width, hidden_size),
            hidden_bias=(width,),
            output_weight=(classes, width),
            output_bias=(classes,),
        )

    def pool(self, states: Tensor) -> Tensor:
        return states.float().mean(0)

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden = linear(features.to(self.hidden_bias), self.hidden_weight, self.hidden_bias).relu()
        logits = linear(hidden, self.output_weight, self.output_bias).cpu()
        probabilities = self.spread(logits.softmax(-1), fallback)
        weights = self.spread(top_k_blend(logits, top_k, temperature), fallback)
        unsure = probabilities.amax(-1, keepdim=True) < self.confidence
        return torch.where(unsure, fallback, weights), probabilities


# Logits are this many times the way from one mean to another, so temperatures lie near 1.
SHARPNESS = 6.0
# A smaller share changes an answer too little to pay for running another expert.
SMALLEST_SHARE = 0.1
TINY = 1e-9


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    return (points[:, None] - others).square().sum(-1)


def trimmed_blend(logits: Tensor, top_k: int, temperature: float) -> Tensor:
    weights = top_k_blend(logits, top_k, temperature)
    weights = weights * (weights >= weights.amax(-1, keepdim=True).clamp(max=SMALLEST_SHARE))
    return weights / weights.sum(-1, keepdim=True)


class GaussianRouter(Router):
    """`whitener` maps features to points in which prompts scatter evenly about their expert's mean.

    A prompt falls back if it leans to the `background`, the mean of everyday prompts, by more than
    its expert's `tolerances` entry, or lies further out than the `radii` entry. `offsets` is the
    squared error of each mean, which would count against experts with few prompts.
    """

    kind = "gaussian"
    whitener: Tensor
    means: Tensor
    background: Tensor
    offsets: Tensor
    tolerances: Tensor
    radii: Tensor

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__(settings, hidden_size)
        classes = len(settings["classes"])
        self.register_buffer(
            "whitener", torch.zeros(hidden_size, hidden_size, dtype=torch.bfloat16)
        )
        self.allocate(
            means=(classes, hidden_size),
            background=(1, hidden_size),
            offsets=(classes,),
            tolerances=(classes,),
            radii=(classes,),
        )

    def pool(self, states: Tensor) -> Tensor:
        # Normalised, since a few tokens have states that are many times larger than the rest.
        return normalize(states[len(self.settings["lead"]) :].float(), dim=-1).mean(0)

    def whiten(self, features: Tensor) -> Tensor:
        return features.to(self.means) @ self.whitener.float().T

    def leans(self, points: Tensor, own: Tensor, others: Tensor, offsets: Tensor | float) -> Tensor:
        """For each of `others`: -1 at the mean of class `own`, 0 half way, and 1 at the other."""
        near = (points - self.means[own]).square().sum(-1) - self.offsets[own]
        far = squared_distances(points, others) - offsets
        return (near[:, None] - far) / squared_distances(self.means[own], others).clamp(min=TINY)

    def class_logits(self, points: Tensor, fallback: Tensor) -> Tensor:
        """[batch, experts], zero for the nearest expert."""
        nearest = (squared_distances(points, self.means) - self.offsets).argmin(-1, keepdim=True)
        own = nearest[:, 0]
        leans = self.leans(points, own, self.means, self.offsets).scatter(1, nearest, 0.0)
        # A mixed prompt lies between two means, so measure from the line that joins them.
        rival = leans.scatter(1, nearest, -torch.inf).max(-1)
        way = ((rival.values + 1) / 2).clamp(0, 0.5)[:, None]
        anchors = self.means[own].lerp(self.means[rival.indices], way)
        remoteness = ((points - anchors).square().sum(-1) / self.radii[own].clamp(min=TINY)).log()
        everyday = self.leans(points, own, self.background, 0.0)[:, 0] - self.tolerances[own]
        strangeness = torch.maximum(everyday, 2 * remoteness).cpu()
        logits = self.spread(leans.cpu(), fallback, -torch.inf)
        return SHARPNESS * torch.where(fallback > 0, logits.maximum(strangeness[:, None]), logits)

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        logits = self.class_logits(self.whiten(features), fallback)
        return trimmed_blend(logits, top_k, temperature), logits.softmax(-1)
