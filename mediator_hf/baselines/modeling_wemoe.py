"""Run a WEMoE model. Each MLP is θ0 + Σ wi · τi, where the prompt sets w for the whole answer."""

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
class GateState:
    """What the gates have decided for one batch.

    Attributes:
        prompt: A mask of the tokens that the gates read, shaped [rows, tokens].
        weights: Each MLP's weights, shaped [rows, experts]. They are added as the layers first run.
    """

    prompt: Tensor
    weights: dict[int, Tensor] = field(default_factory=dict)


GATE_STATE: ContextVar[GateState] = ContextVar("wemoe_gate_state")


@contextmanager
def using(state: GateState) -> Iterator[None]:
    """Give `state` to the layers that run in this thread during the block."""
    token = GATE_STATE.set(state)
    try:
        yield
    finally:
        GATE_STATE.reset(token)


def for_rows(values: Tensor, states: Tensor) -> Tensor:
    """Repeat each row of `values` as beams, or several answers to a prompt, did in `states`."""
    return values.to(states).repeat_interleave(len(states) // len(values), 0)


def cache_in(values: Any) -> Any:
    """Return the cache in a call's arguments or outputs, under either of transformers' names."""
    caches = (value for name, value in values.items() if name in ("cache", "past_key_values"))
    return next((cache for cache in caches if cache is not None), None)


class WemoeConfig(GatedConfig):
    """WEMoE needs nothing beyond a gated config."""

    model_type = "mediator_wemoe"


class Ensembled(nn.Module):
    """A linear layer, plus a weighted sum of its task vectors.

    Its output is linear in its weights, so rows can differ without a copy of the matrix each. `key`
    names the MLP whose gate gives the weights.
    """

    def __init__(self, linear: nn.Module, count: int, key: int) -> None:
        super().__init__()
        self.key, self.base = key, linear
        self.vectors = nn.ModuleList(copy.deepcopy(linear) for _ in range(count))

    def forward(self, states: Tensor) -> Tensor:
        weights = for_rows(GATE_STATE.get().weights[self.key], states)
        output = self.base(states)
        for vector, row_weights in zip(self.vectors, weights.T, strict=True):
            output = output + row_weights[:, None, None] * vector(states)
        return output


class EnsembledMlp(nn.Module):
    """An MLP of `Ensembled` layers, and a gate that weighs them by its mean over the prompt."""

    def __init__(self, mlp: nn.Module, config: WemoeConfig) -> None:
        super().__init__()
        width, count = config.text_config.hidden_size, len(config.expert_names)
        self.gate = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, count))
        self.key, self.block = id(self), mlp
        for name, module in list(mlp.named_modules()):
            if list(module.parameters(recurse=False)):
                mlp.set_submodule(name, Ensembled(module, count, self.key))

    def forward(self, states: Tensor) -> Tensor:
        state = GATE_STATE.get()
        if self.key not in state.weights:
            prompt = for_rows(state.prompt, states)[..., None].float()
            each = self.gate(states[:, : prompt.shape[1]])
            state.weights[self.key] = (each * prompt).sum(1) / prompt.sum(1)
        return self.block(states)


class WemoeForCausalLM(GatedModel):
    """A stock model with an `EnsembledMlp` in the place of each MLP."""

    config_class = WemoeConfig

    def gated(self, mlp: nn.Module) -> nn.Module:
        return EnsembledMlp(mlp, self.config)

    def _gate_state(self, input_ids: Tensor, arguments: dict[str, Any]) -> GateState:
        """Return the state under which the call's cache was filled, or else a new one.

        In a new state the prompt is all that comes before a row's first label.
        """
        cache = cache_in(arguments)
        if cache is not None and cache.get_seq_length() > 0:
            return cache.wemoe_gate_state
        mask, labels = arguments.get("attention_mask"), arguments.get("labels")
        mask = (torch.ones_like(input_ids) if mask is None else mask).bool()
        if labels is None:
            return GateState(mask)
        prompt = mask & (((labels >= 0) & mask).cumsum(1) == 0)
        return GateState(torch.where(prompt.any(1, keepdim=True), prompt, mask))

    def forward(self, input_ids: Tensor, logits_to_keep: int = 0, **kwargs: Any) -> Any:
        state = self._gate_state(input_ids, kwargs)
        with using(state):
            output = super().forward(input_ids, logits_to_keep, **kwargs)
        if (cache := cache_in(kwargs if isinstance(output, tuple) else output)) is not None:
            cache.wemoe_gate_state = state
        return output

    def generate(self, inputs: Tensor | None = None, **kwargs: Any) -> Any:
        state = self._gate_state(kwargs["input_ids"] if inputs is None else inputs, kwargs)
        with using(state):
            output = super().generate(inputs, **kwargs)
        if (cache := cache_in(kwargs if isinstance(output, Tensor) else output)) is not None:
            cache.wemoe_gate_state = state
        return output


WemoeConfig.register_for_auto_class()
WemoeForCausalLM.register_for_auto_class("AutoModelForCausalLM")
