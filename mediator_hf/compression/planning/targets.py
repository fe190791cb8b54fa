"""Describe the tensors to which other engines can add deltas."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from mediator_hf.runtime.errors import OptionError

# llama.cpp's adapters reach a tied embedding only in these families.
TIED_FAMILIES = ("granite", "llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Target:
    """This is an engine that runs a merge.

    Attributes:
        adaptable: It returns the names of a model's parameters that can have a delta.
        is_low_rank: Whether it runs deltas as LoRA adapters, and so takes no other encoding.
    """

    title: str
    adaptable: Callable[[PreTrainedModel], set[str]]
    is_low_rank: bool


def saved_names(model: PreTrainedModel) -> dict[str, str]:
    """Return each parameter's name in a stock checkpoint, unless saving splits or joins it."""
    blanks = {
        name: torch.empty_like(parameter, device="meta")
        for name, parameter in model.named_parameters(remove_duplicate=False)
    }
    saved = {id(blank): name for name, blank in revert_weight_conversion(model, blanks).items()}
    return {name: saved[id(blank)] for name, blank in blanks.items() if id(blank) in saved}


def _adaptable_in_vllm(model: PreTrainedModel) -> set[str]:
    """Return the parameters of linear layers, embeddings and norms that have no gate.

    vLLM uses the others, such as the weights of fused experts, in the middle of its own kernels,
    where no hook can add to their products.
    """
    names: set[str] = set()
    for owner, module in model.named_modules():
        parameters = dict(module.named_parameters(owner, recurse=False))
        is_gated = "gate" in inspect.signature(module.forward).parameters
        is_norm = not is_gated and all(parameter.ndim == 1 for parameter in parameters.values())
        is_known = is_norm or isinstance(module, nn.Linear | Conv1D | nn.Embedding)
        if is_known and parameters.keys() - {f"{owner}.bias"} == {f"{owner}.weight"}:
            names |= parameters.keys()
    return names & saved_names(model).keys()


def _adaptable_in_llama_cpp(model: PreTrainedModel) -> set[str]:
    """Return the weights of linear layers, and in most models of the embedding and the head."""
    family, ends = (
        model.config.model_type,
        (model.get_input_embeddings(), model.get_output_embeddings()),
    )
    modules = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    if not (modules := [module for module in modules if module not in ends]):
        raise OptionError(f"llama.cpp has no adapters for a {family} model")
    if family in TIED_FAMILIES or not model.all_tied_weights_keys:
        modules += ends
    return {f"{name}.weight" for name, module in model.named_modules() if module in modules}


TARGETS = {
    "vllm": Target("vLLM", _adaptable_in_vllm, is_low_rank=False),
    "llama.cpp": Target("llama.cpp", _adaptable_in_llama_cpp, is_low_rank=True),
}
