"""WEMoE at run time: each MLP is θ0 + Σ wi · τi, with w set by the prompt and then held."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .modeling_gated import GatedConfig, GatedModel


@dataclass
class Held:
    """`prompt` marks the tokens that the gates read. `weights` fills as the layers first run."""

    prompt: Tensor
    weights: dict[int, Tensor] = field(default_factory=dict)


HELD: ContextVar[Held] = ContextVar("wemoe_held")


@contextmanager
def holding(held: Held) -> Iterator[None]:
    token = HELD.set(held)
    try:
        yield
    finally:
        HELD.reset(token)


def for_rows(values: Tensor, states: Tensor) -> Tensor:
    """Beams, and several answers to one prompt, repeat each row."""
    return values.to(states).repeat_interleave(len(states) // len(values), 0)


def cache_in(values: Any) -> Any:
    """transformers has two names for it."""
    caches = (value for name, value in values.items() if name in ("cache", "past_key_values"))
    return next((cache for cache in caches if cache is not None), None)


class WemoeConfig(GatedConfig):
    model_type = "mediator_wemoe"


class Ensembled(nn.Module):
    """A linear layer's output is linear in its weights, so rows can differ without a copy each."""

    def __init__(self, linear: nn.Module, count: int, key: int) -> None:
        super().__init__()
        self.key, self.base = key, linear
        self.vectors = nn.ModuleList(copy.deepcopy(linear) for _ in range(count))

    def forward(self, states: Tensor) -> Tensor:
        weights = for_rows(HELD.get().weights[self.key], states)
        output = self.base(states)
        for vector, own in zip(self.vectors, weights.T, strict=True):
            output = output + own[:, None, None] * vector(states)
        return output


class EnsembledMlp(nn.Module):
    def __init__(self, mlp: nn.Module, config: WemoeConfig) -> None:
        super().__init__()
        width, count = config.text_config.hidden_size, len(config.expert_names)
        self.gate = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, count))
        self.key, self.block = id(self), mlp
        for name, module in list(mlp.named_modules()):
            if list(module.parameters(recurse=False)):
                mlp.set_submodule(name, Ensembled(module, count, self.key))

    def forward(self, states: Tensor) -> Tensor:
        held = HELD.get()
        if self.key not in held.weights:
            prompt = for_rows(held.prompt, states)[..., None].float()
            each = self.gate(states[:, : prompt.shape[1]])
            held.weights[self.key] = (each * prompt).sum(1) / prompt.sum(1)
        return self.block(states)


class WemoeForCausalLM(GatedModel):
    config_class = WemoeConfig

    def gated(self, mlp: nn.Module) -> nn.Module:
        return EnsembledMlp(mlp, self.config)

    def _held(self, input_ids: Tensor, arguments: dict[str, Any]) -> Held:
        """What the cache was filled under. Else the prompt is all before the first label."""
        cache = cache_in(arguments)
        if cache is not None and cache.get_seq_length() > 0:
            return cache.wemoe_held
        mask, labels = arguments.get("attention_mask"), arguments.get("labels")
        mask = (torch.ones_like(input_ids) if mask is None else mask).bool()
        if labels is None:
            return Held(mask)
        prompt = mask & (((labels >= 0) & mask).cumsum(1) == 0)
        return Held(torch.where(prompt.any(1, keepdim=True), prompt, mask))

    def forward(self, input_ids: Tensor, logits_to_keep: int = 0, **kwargs: Any) -> Any:
        held = self._held(input_ids, kwargs)
        with holding(held):
            output = super().forward(input_ids, logits_to_keep, **kwargs)
        if (cache := cache_in(kwargs if isinstance(output, tuple) else output)) is not None:
            cache.wemoe_held = held
        return output

    def generate(self, inputs: Tensor | None = None, **kwargs: Any) -> Any:
        held = self._held(kwargs["input_ids"] if inputs is None else inputs, kwargs)
        with holding(held):
            output = super().generate(inputs, **kwargs)
        if (cache := cache_in(kwargs if isinstance(output, Tensor) else output)) is not None:
            cache.wemoe_held = held
        return output


WemoeConfig.register_for_auto_class()
WemoeForCausalLM.register_for_auto_class("AutoModelForCausalLM")
