"""Run a Branch-Train-MiX model, in which a gate mixes some experts' MLPs for each token."""

import copy

import torch
from torch import Tensor, nn

from .modeling_gated import GatedConfig, GatedModel


def top_shares(logits: Tensor, count: int) -> Tensor:
    """Return the softmax over the top `count` of `logits` [tokens, experts], and 0 elsewhere."""
    top = logits.float().softmax(-1).topk(min(count, logits.shape[-1]))
    total = top.values.sum(-1, keepdim=True)
    # A lone share is always 1, but the gate must still get a gradient.
    shares = top.values / (total.detach() if count == 1 else total)
    return torch.zeros_like(logits).scatter(-1, top.indices, shares.to(logits.dtype))


class BtxConfig(GatedConfig):
    """A gated config that also says how many experts' MLPs each token goes through."""

    model_type = "mediator_btx"

    experts_per_token: int = 2


class Mixture(nn.Module):
    """One copy of an MLP for each expert, and a linear gate that chooses among them."""

    def __init__(self, mlp: nn.Module, config: BtxConfig) -> None:
        super().__init__()
        self.experts_per_token = config.experts_per_token
        self.branches = nn.ModuleList(copy.deepcopy(mlp) for _ in config.expert_names)
        self.gate = nn.Linear(config.text_config.hidden_size, len(self.branches), bias=False)

    def forward(self, states: Tensor) -> Tensor:
        tokens = states.flatten(0, -2)
        shares = top_shares(self.gate(tokens), self.experts_per_token)
        mixed = torch.zeros_like(tokens)
        for branch, branch_shares in zip(self.branches, shares.T, strict=True):
            if len(chosen := branch_shares.nonzero()[:, 0]):
                mixed.index_add_(0, chosen, branch(tokens[chosen]) * branch_shares[chosen, None])
        return mixed.view_as(states)


class BtxForCausalLM(GatedModel):
    """A stock model with a `Mixture` in the place of each MLP."""

    config_class = BtxConfig

    def gated(self, mlp: nn.Module) -> nn.Module:
        return Mixture(mlp, self.config)


BtxConfig.register_for_auto_class()
BtxForCausalLM.register_for_auto_class("AutoModelForCausalLM")
