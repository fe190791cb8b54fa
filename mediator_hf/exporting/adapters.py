"""Turns one expert's deltas into a PEFT LoRA adapter of the centre."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mediator_hf.compression.svd import randomized_svd
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.experts import blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

PREFIX = "base_model.model."
LORA_MODULES = (nn.Linear, Conv1D, nn.Embedding)

Factors = tuple[Tensor, Tensor]


@dataclass
class Adapter:
    """`factors` change a module's weight by left @ right; `copies` replace whole modules.

    `truncated` and `omitted` name the tensors whose deltas have no exact form here.
    """

    model: MediatorForCausalLM
    factors: dict[str, Factors] = field(default_factory=dict)
    copies: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    truncated: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: MediatorForCausalLM, expert: int, rank: int, lora_only: bool) -> "Adapter":
        adapter = cls(model)
        for index, name in enumerate(model.config.tensor_names):
            if (delta := model.experts.delta(expert, str(index))) is not None:
                adapter._add(name, delta, rank, lora_only)
        return adapter

    def _add(self, name: str, delta: Delta, rank: int, lora_only: bool) -> None:
        backbone = self.model.backbone
        owner, _, own = name.rpartition(".")
        module, centre = backbone.get_submodule(owner), backbone.get_parameter(name)
        if isinstance(module, LORA_MODULES) and own == "weight":
            if exact := getattr(delta, "factors", None):
                factors = exact()
            else:
                factors = randomized_svd(delta.dense(centre), rank)
                self.truncated += [name] if rank < min(centre.shape) else []
            aliases = [a for a, first in backbone.all_tied_weights_keys.items() if first == name]
            self.factors |= {n.removesuffix(".weight"): factors for n in [name, *aliases]}
        elif lora_only or isinstance(module, LORA_MODULES) or _has_inner_weights(module):
            # A copy would have to include the matrices that LoRA is there to avoid.
            self.omitted.append(name)
        else:
            copy = self.copies.setdefault(owner, dict(module.state_dict()))
            copy[own] = blended(centre, [(delta, 1.0)])

    def weight(self, name: str) -> Tensor:
        """A tensor of the centre with this adapter applied."""
        owner, _, own = name.rpartition(".")
        if owner in self.copies:
            return self.copies[owner][own]
        centre = getattr(self.model.backbone.get_submodule(owner), own)
        if own == "weight" and owner in self.factors:
            return centre.float().addmm(*self.factors[owner])
        return centre

    def save(self, folder: Path) -> None:
        backbone = self.model.backbone
        factors = self.factors or _no_change(backbone)
        tensors = {
            f"{PREFIX}{owner}.{own}": tensor
            for owner, copy in self.copies.items()
            for own, tensor in copy.items()
        }
        for owner, pair in factors.items():
            for key, tensor in _lora_tensors(backbone.get_submodule(owner), *pair).items():
                tensors[f"{PREFIX}{owner}.{key}"] = tensor
        ranks = {re.escape(owner): len(right) for owner, (_, right) in factors.items()}
        top = max(ranks.values())
        lower = {pattern: rank for pattern, rank in ranks.items() if rank != top}
        # Alpha equals the rank everywhere, so the scale is 1 even where patterns are ignored.
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "inference_mode": True,
            "bias": "none",
            "r": top,
            "lora_alpha": top,
            "rank_pattern": lower,
            "alpha_pattern": lower,
            "fan_in_fan_out": any(isinstance(backbone.get_submodule(o), Conv1D) for o in factors),
            "target_modules": list(factors),
            "modules_to_save": list(self.copies) or None,
        }
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
        # Copies, since a tied head shares its factors and safetensors refuses shared memory.
        apart = {k: t.clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}
        save_file(apart, folder / "adapter_model.safetensors", {"format": "pt"})


def _has_inner_weights(module: nn.Module) -> bool:
    return any("." in name for name, _ in module.named_parameters())


def _lora_tensors(module: nn.Module, left: Tensor, right: Tensor) -> dict[str, Tensor]:
    if isinstance(module, nn.Embedding):
        return {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
    if isinstance(module, Conv1D):
        left, right = right.T, left.T
    return {"lora_A.weight": right, "lora_B.weight": left}


def _no_change(backbone: nn.Module) -> dict[str, Factors]:
    """PEFT refuses an adapter without a target, but every route needs an adapter."""
    owner, module = next(
        (name, module)
        for name, module in backbone.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    )
    rows, columns = module.weight.shape
    return {owner: (torch.zeros(rows, 1), torch.zeros(1, columns))}
