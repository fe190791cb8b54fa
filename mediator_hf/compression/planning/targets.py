"""Describe what the adapters of other engines can hold."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.errors import OptionError

# This holds the rank of each delta, by expert and then by tensor.
Ranks = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Target:
    """This is an engine that runs deltas as LoRA adapters, so none on norms, biases or positions.

    Attributes:
        linear_layers: The classes of the layers that its adapters reach.
        embedding_families: The model types whose embedding and head they reach too.
        untied_embeddings: Whether they reach those in every model that keeps the two apart.
        slot_ranks: The ranks to which it can pad its adapters, if a blend must be a single one.
    """

    title: str
    linear_layers: tuple[type[nn.Module], ...]
    embedding_families: tuple[str, ...]
    untied_embeddings: bool = False
    largest_vocabulary: float = float("inf")
    slot_ranks: tuple[int, ...] = ()

    def adaptable(self, model: PreTrainedModel) -> set[str]:
        """Return the names of the parameters that can have a delta."""
        config, ends = model.config, (model.get_input_embeddings(), model.get_output_embeddings())
        modules = [module for module in model.modules() if isinstance(module, self.linear_layers)]
        if not (modules := [module for module in modules if module not in ends]):
            raise OptionError(f"{self.title} has no adapters for a {config.model_type} model")
        untied = self.untied_embeddings and not model.all_tied_weights_keys
        small = config.get_text_config().vocab_size <= self.largest_vocabulary
        if small and (untied or config.model_type in self.embedding_families):
            modules += ends
        return {f"{name}.weight" for name, module in model.named_modules() if module in modules}

    def slot_rank(self, rank: int) -> int:
        """Return the smallest slot that holds this rank."""
        return next(slot for slot in self.slot_ranks if slot >= rank)


TARGETS = {
    "vllm": Target(
        "vLLM",
        (nn.Linear,),
        ("granite", "llama", "qwen3"),
        largest_vocabulary=258_048,
        slot_ranks=(8, 16, 32, 64, 128, 256, 320, 512),
    ),
    "llama.cpp": Target(
        "llama.cpp",
        (nn.Linear, Conv1D),
        ("granite", "llama", "mistral", "qwen2", "qwen3"),
        untied_embeddings=True,
    ),
}


@dataclass(frozen=True)
class Blends:
    """This describes the blends that one of an engine's slots must hold.

    They are any `top_k` experts, or any two, and the blend that stands in for the `fallback`
    together with the experts that the router may add to it.
    """

    top_k: int
    fallback: str
    fallback_blend: Collection[str]

    @classmethod
    def of(cls, config: MediatorConfig) -> Self:
        return cls(config.top_k, config.fallback, config.fallback_blend or ())

    def rank(self, ranks: Ranks) -> int:
        """Return the highest rank of any matrix in any of the blends."""
        tensors = {name for by_tensor in ranks.values() for name in by_tensor}
        columns = (
            {expert: by_tensor.get(name, 0) for expert, by_tensor in ranks.items()}
            for name in tensors
        )
        return max(map(self.matrix_rank, columns), default=0)

    def matrix_rank(self, ranks: Mapping[str, int]) -> int:
        """Return one matrix's highest rank in any of the blends, given its rank by expert."""
        blend = self.fallback_blend
        others = (rank for name, rank in ranks.items() if name not in (*blend, self.fallback))
        with_fallback = sum(ranks[name] for name in blend) + _sum_of_largest(others, self.top_k - 1)
        return max(with_fallback, _sum_of_largest(ranks.values(), max(2, self.top_k)))


def _sum_of_largest(values: Iterable[int], count: int) -> int:
    return sum(sorted(values, reverse=True)[:count])
