"""Turn one expert's deltas into a PEFT LoRA adapter of the centre."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mediator_hf.compression.svd import randomized_svd
from mediator_hf.runtime.deltas import Delta, Int4Factors, blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routed_modules import tensor_layers, tied_names
from mediator_hf.runtime.routes import Route

PREFIX, WEIGHTS_FILE = "base_model.model.", "adapter_model.safetensors"
LORA_MODULES = (nn.Linear, Conv1D, nn.Embedding)

# The left factor [rows, rank] and the right factor [rank, columns] of a change to a weight.
Factors = tuple[Tensor, Tensor]


class AdapterLimits(NamedTuple):
    """What the program that will run an adapter can take.

    Attributes:
        tensors: The names of the tensors that an adapter may change, or None for all.
        max_rank: The highest rank of a matrix, or None for any.
        lora_only: Leave out the deltas that need a copy of a module, such as a norm's.
    """

    tensors: Collection[str] | None = None
    max_rank: int | None = None
    lora_only: bool = True


@dataclass
class Adapter:
    """Changes to the centre of `model`, in the forms that PEFT has.

    Attributes:
        factors: By module, the factors whose product is added to its weight.
        copies: By module, the state dict that replaces its tensors.
        truncated: The names of the tensors whose deltas were cut to a lower rank.
        omitted: The names of the tensors whose deltas were left out.
    """

    model: MediatorForCausalLM
    factors: dict[str, Factors] = field(default_factory=dict)
    copies: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    truncated: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, model: MediatorForCausalLM, expert: int, rank: int, limits: AdapterLimits
    ) -> "Adapter":
        """Convert an expert's deltas. Those that are not of low rank already are cut to `rank`."""
        adapter = cls(model)
        for index, name in enumerate(model.config.tensor_names):
            if (delta := model.experts.delta(expert, str(index))) is not None:
                adapter._add(name, delta, rank, limits)
        return adapter

    @classmethod
    def mixed(
        cls, model: MediatorForCausalLM, route: Route, adapters: Mapping[str, "Adapter"]
    ) -> "Adapter":
        """Join the experts' `adapters`, by name, into the one for a route of one row."""
        mixed, backbone = cls(model), model.backbone
        for name, column in zip(route.names, route.coefficients[0].unbind(-1), strict=True):
            if not column.any():
                continue
            part, by_layer = adapters[name], column.flatten().tolist()
            owners = [*part.factors, *part.copies]
            layers = tensor_layers(backbone, [f"{owner}.weight" for owner in owners])
            for owner, layer in zip(owners, layers, strict=True):
                if coefficient := by_layer[layer % len(by_layer)]:
                    mixed._add_share(part, owner, coefficient)
        return mixed

    def _add_share(self, part: "Adapter", owner: str, coefficient: float) -> None:
        """Add a multiple of another adapter's change to one module."""
        if owner in part.factors:
            left, right = part.factors[owner]
            lefts, rights = self.factors.get(owner, (left[:, :0], right[:0]))
            self.factors[owner] = (
                torch.cat([lefts, coefficient * left], 1),
                torch.cat([rights, right]),
            )
            return
        centre = self.model.backbone.get_submodule(owner).state_dict()
        copy = self.copies.setdefault(owner, dict(centre))
        for leaf, tensor in part.copies[owner].items():
            if tensor.is_floating_point():
                copy[leaf] = copy[leaf].float() + coefficient * (tensor.float() - centre[leaf])

    def _add(self, name: str, delta: Delta, rank: int, limits: AdapterLimits) -> None:
        backbone = self.model.backbone
        owner, _, leaf = name.rpartition(".")
        module, centre = backbone.get_submodule(owner), backbone.get_parameter(name)
        if limits.tensors is not None and name not in limits.tensors:
            self.omitted.append(name)
        elif isinstance(module, LORA_MODULES) and leaf == "weight":
            factors = self._factors(name, delta, rank, limits.max_rank)
            aliases = [a for a, first in tied_names(backbone).items() if first == name]
            self.factors |= {n.removesuffix(".weight"): factors for n in [name, *aliases]}
        elif limits.lora_only or isinstance(module, LORA_MODULES) or _has_inner_weights(module):
            # A copy would have to include the matrices that LoRA is there to avoid.
            self.omitted.append(name)
        else:
            copy = self.copies.setdefault(owner, dict(module.state_dict()))
            copy[leaf] = blended(centre, [(delta, 1.0)])

    def _factors(self, name: str, delta: Delta, rank: int, max_rank: int | None) -> Factors:
        """Return a delta's factors, and note its name if they are not exact."""
        centre, exact = self.model.backbone.get_parameter(name), getattr(delta, "factors", None)
        if exact and delta.size <= (max_rank or delta.size):
            return exact()
        rank = max_rank if exact and max_rank else rank
        if rank < min(centre.shape):
            self.truncated.append(name)
            if isinstance(delta, Int4Factors):
                # Its leading components were fitted to matter most, which an SVD cannot know.
                left, right = delta.factors()
                return left[:, :rank], right[:rank]
        return randomized_svd(delta.dense(centre), rank)

    @property
    def rank(self) -> int:
        """The highest rank among the factors."""
        return max((len(right) for _, right in self.factors.values()), default=0)

    @property
    def changes_tied(self) -> bool:
        """True if the adapter changes a weight that the model ties to another."""
        tied = self.model.backbone.all_tied_weights_keys
        return any(f"{owner}.weight" in tied for owner in self.factors)

    def weight(self, name: str) -> Tensor:
        """Return the centre's tensor `name` with this adapter applied."""
        owner, _, leaf = name.rpartition(".")
        if owner in self.copies:
            return self.copies[owner][leaf]
        centre = getattr(self.model.backbone.get_submodule(owner), leaf)
        if leaf == "weight" and owner in self.factors:
            return centre.float().addmm(*self.factors[owner])
        return centre

    def save(
        self, folder: Path, dtype: torch.dtype = torch.float32, as_stored: bool = False
    ) -> None:
        """Write a PEFT folder.

        `as_stored` leaves a Conv1D's factors in the orientation of its weight, as llama.cpp's
        converter wants them. PEFT wants them transposed.
        """
        backbone = self.model.backbone
        factors = self.factors or _zero_factors(backbone)
        tensors = {
            f"{PREFIX}{owner}.{leaf}": tensor
            for owner, copy in self.copies.items()
            for leaf, tensor in copy.items()
        }
        for owner, pair in factors.items():
            module = backbone.get_submodule(owner)
            for key, tensor in _lora_tensors(module, *_balanced(*pair), as_stored).items():
                tensors[f"{PREFIX}{owner}.{key}"] = tensor.to(dtype)
        ranks = {owner: len(right) for owner, (_, right) in factors.items()}
        transposed = any(isinstance(backbone.get_submodule(owner), Conv1D) for owner in factors)
        write_adapter(folder, tensors, ranks, transposed, self.copies)


def write_adapter(
    folder: Path,
    tensors: Mapping[str, Tensor],
    ranks: Mapping[str, int],
    transposed: bool = False,
    copied: Collection[str] = (),
) -> None:
    """Write tensors that have PEFT's names, and their adapter_config.json.

    `ranks` has the rank of each module that has factors, and `copied` names the modules that are
    saved whole. `transposed` says that the model's weights are those of Conv1D layers.
    """
    top = max(ranks.values())
    lower = {re.escape(owner): rank for owner, rank in ranks.items() if rank != top}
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
        "fan_in_fan_out": transposed,
        "target_modules": list(ranks),
        "modules_to_save": list(copied) or None,
    }
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")
    # Copies, since a tied head shares its factors and safetensors refuses shared memory.
    apart = {
        key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()
    }
    save_file(apart, folder / WEIGHTS_FILE, {"format": "pt"})


def _balanced(left: Tensor, right: Tensor) -> Factors:
    """Rescale each component's two halves to about one size, so that neither underflows in float16.
    The scales are powers of two, which change no digits."""
    ratios = (right.norm(dim=1) / left.norm(dim=0)).log2().nan_to_num(0.0, 0.0, 0.0)
    scales = (ratios / 2).round().exp2()
    return left * scales, right / scales[:, None]


def _has_inner_weights(module: nn.Module) -> bool:
    return any("." in name for name, _ in module.named_parameters())


def _lora_tensors(
    module: nn.Module, left: Tensor, right: Tensor, as_stored: bool
) -> dict[str, Tensor]:
    """Return a module's factors under PEFT's names, and in its orientation."""
    if isinstance(module, nn.Embedding):
        return {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
    if isinstance(module, Conv1D) and not as_stored:
        left, right = right.T, left.T
    return {"lora_A.weight": right, "lora_B.weight": left}


def _zero_factors(backbone: nn.Module) -> dict[str, Factors]:
    """Return factors of zeros. Every expert needs an adapter, and PEFT refuses an empty one."""
    owner, module = next(
        (name, module)
        for name, module in backbone.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    )
    rows, columns = module.weight.shape
    return {owner: (torch.zeros(rows, 1), torch.zeros(1, columns))}
