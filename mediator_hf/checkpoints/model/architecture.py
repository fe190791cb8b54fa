"""Learn a model's tensors from its stock class, without allocating them."""

import copy
import re
from collections import Counter
from collections.abc import Iterable
from types import SimpleNamespace

import torch
from accelerate import init_empty_weights
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights


def meta_model(config: PreTrainedConfig, **options: str) -> PreTrainedModel:
    """Return the stock causal LM in fp32, with tied meta parameters and real buffers."""
    # Drawing random weights is slow even on the meta device.
    with init_empty_weights(include_buffers=False), no_init_weights():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False, **options
        )
    # Inside the context, assigning a parameter copies it, which undoes the ties.
    model.tie_weights()
    return model.eval()


def set_tying(config: PreTrainedConfig, tied: bool) -> None:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied


class Architecture:
    """This knows the names and shapes that a model's tensors have in memory.

    `aliases` maps each name that can be tied, such as the head's, to the name that it is tied to.
    `vocabulary_tensors` are those with a row for each token, and `rows` is how many they have.
    """

    def __init__(self, config: PreTrainedConfig) -> None:
        config = copy.deepcopy(config)
        set_tying(config, True)
        self.model = meta_model(config)
        self.tensors: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        first_names: dict[int, str] = {}
        self.aliases = {
            name: first
            for name, tensor in self.tensors.items()
            if (first := first_names.setdefault(id(tensor), name)) != name
        }
        ends = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        rows = self.rows = self.model.get_input_embeddings().weight.shape[0]
        parameters = [parameter for end in ends if end for parameter in end.parameters()]
        by_token = {parameter for parameter in parameters if len(parameter) == rows}
        self.vocabulary_tensors = [
            name for name, tensor in self.tensors.items() if tensor in by_token
        ]

    def shape(self, name: str, vocabulary_size: int) -> torch.Size:
        shape = self.tensors[name].shape
        if name in self.vocabulary_tensors:
            return torch.Size([vocabulary_size, *shape[1:]])
        return shape

    def shapes(self, vocabulary_size: int, tied: bool) -> dict[str, torch.Size]:
        """Return the shape of every tensor at this size of vocabulary, less any that is tied."""
        names = [name for name in self.tensors if not (tied and name in self.aliases)]
        return {name: self.shape(name, vocabulary_size) for name in names}

    def without_stale(self, keys: Iterable[str]) -> list[str]:
        """Drop the buffers that older releases saved and that transformers now ignores."""
        # masked_bias, a constant, is in older GPT-2 fine-tunes but not on that class's list.
        keys = {key for key in keys if not key.endswith(".masked_bias")}
        keys -= dict(self.model.named_buffers(remove_duplicate=False)).keys()
        report = SimpleNamespace(missing_keys=set(), unexpected_keys=keys)
        self.model._adjust_missing_and_unexpected_keys(report)
        return sorted(report.unexpected_keys)


def total_bytes(shapes: dict[str, torch.Size], dtype: torch.dtype) -> int:
    return sum(shape.numel() for shape in shapes.values()) * dtype.itemsize


def largest_layer_bytes(shapes: dict[str, torch.Size]) -> int:
    """Return the fp32 size of the biggest numbered layer, or of any bigger tensor outside one."""
    sizes: Counter[str] = Counter()
    for name, shape in shapes.items():
        layer = re.match(r".*?\.\d+\.", name)
        sizes[layer[0] if layer else name] += shape.numel()
    return max(sizes.values()) * torch.float32.itemsize
