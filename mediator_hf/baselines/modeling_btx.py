"""Branch-Train-MiX at run time: for each token, a gate mixes some of the experts' MLPs."""

import copy

import torch
from torch import Tensor, nn

from .modeling_gated import GatedConfig, GatedModel


def top_shares(logits: Tensor, count: int) -> Tensor:
    """softmax over the top `count`, and zero elsewhere."""
    top = logits.float().softmax(-1).topk(min(count, logits.shape[-1]))
    total = top.values.sum(-1, keepdim=True)
    # A lone share is always 1, but the gate must still get a gradient.
    shares = top.values / (total.detach() if count == 1 else total)
    return torch.zeros_like(logits).scatter(-1, top.indices, shares.to(logits.dtype))


class BtxConfig(GatedConfig):
    model_type = "mediator_btx"

    experts_per_token: int = 2


class Mixture(nn.Module):
    def __init__(self, mlp: nn.Module, config: BtxConfig) -> None:
        super().__init__()
        self.experts_per_token = config.experts_per_token
        self.branches = nn.ModuleList(copy.deepcopy(mlp) for _ in config.expert_names)
        self.gate = nn.Linear(config.text_config.hidden_size, len(self.branches), bias=False)

    def forward(self, states: Tensor) -> Tensor:
        tokens = states.flatten(0, -2)
        shares = top_shares(self.gate(tokens), self.experts_per_token)
        mixed = torch.zeros_like(tokens)
        for branch, own in zip(self.branches, shares.T, strict=True):
            if len(chosen := own.nonzero()[:, 0]):
                mixed.index_add_(0, chosen, branch(tokens[chosen]) * own[chosen, None])
        return mixed.view_as(states)


class BtxForCausalLM(GatedModel):
    config_class = BtxConfig

    def gated(self, mlp: nn.Module) -> nn.Module:
        return Mixture(mlp, self.config)


BtxConfig.register_for_auto_class()
BtxForCausalLM.register_for_auto_class("AutoModelForCausalLM")
