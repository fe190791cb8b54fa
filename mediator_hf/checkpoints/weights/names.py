"""Translate the names of tensors on disk into their names in the stock causal LM."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from mediator_hf.checkpoints.model.architecture import Architecture
from mediator_hf.checkpoints.model.composite import is_composite

# torch.compile, FSDP and activation checkpointing can wrap a module at any depth.
_TORCH_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
# Where trainers and multimodal models usually keep a language model.
_HOLDERS = ("module", "model", "base_model", "pretrained_model", "language_model", "text_model")
_HEAD = re.compile(r"head|score|classifier|value|mtp|nextn")
_TOWER = re.compile(r"vision|visual|image|audio|modal|projector")

Renamed = tuple[str, str | None]


class Renamer:
    """This applies transformers' mapping from names on disk to names in memory."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        mapping = get_model_conversion_mapping(architecture.model)
        self._renamings = _of_kind(mapping, WeightRenaming)
        self._converters = _of_kind(mapping, WeightConverter)

    def __call__(self, key: str) -> Renamed:
        """Return the name in memory and, if the tensor must be converted, the pattern for that."""
        tensors, prefix = self._architecture.tensors, self._architecture.model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, tensors)
        return (key, None) if name not in tensors and key in tensors else (name, pattern)

    def converter(self, pattern: str) -> WeightConverter:
        return next(entry for entry in self._converters if pattern in entry.source_patterns)

    def is_spare(self, name: str) -> bool:
        """Return whether a tensor belongs to something that was saved beside the language model."""
        return False


class InputRenamer(Renamer):
    """This also finds the language model inside a training wrapper or a multimodal model."""

    def __init__(
        self, architecture: Architecture, saved: PreTrainedConfig, keys: Iterable[str]
    ) -> None:
        super().__init__(architecture)
        self._composite = is_composite(saved)
        outer = self._composite and get_checkpoint_conversion_mapping(saved.model_type)
        self._outer_renamings = _of_kind(outer or [], WeightRenaming)
        self._converters += _of_kind(outer or [], WeightConverter)

        embedding = architecture.vocabulary_tensors[0].split(".")
        trunk = embedding[:-2]
        self._holders = {*_HOLDERS, *trunk}
        # This has the path of each module that sits directly in the model or in its trunk.
        self._paths: dict[str, str] = {}
        for depth in range(len(trunk) + 1):
            holder = architecture.model.get_submodule(".".join(trunk[:depth]))
            for child, _ in holder.named_children():
                self._paths[child] = ".".join([*trunk[:depth], child])
        # Any other wrapper gives itself away by the name under which the embedding was saved.
        found = [key for key in keys if key.split(".")[-2:] == embedding[-2:]]
        if len(found) == 1:
            self._holders |= {*found[0].split(".")[:-2]}

    def __call__(self, key: str) -> Renamed:
        key = _TORCH_WRAPPERS.sub("", key)
        stock = super().__call__
        for spelling in self._spellings(key):
            if (renamed := stock(spelling))[0] in self._architecture.tensors:
                return renamed
        return self._placed(key), None

    def is_spare(self, name: str) -> bool:
        if name in self._architecture.tensors:
            return False
        return self._bare(name).partition(".")[0] not in self._paths or self._predicts_ahead(name)

    def is_tower(self, name: str) -> bool:
        """Return whether a spare tensor belongs to a tower or its projector, and not to a head."""
        owner = self._bare(name).partition(".")[0]
        if owner in self._paths or _HEAD.search(owner):
            return False
        return self._composite or bool(_TOWER.search(owner))

    def is_head(self, name: str) -> bool:
        """Return whether a tensor belongs to a second head, such as a value head."""
        return self.is_spare(name) and bool(_HEAD.search(self._bare(name).partition(".")[0]))

    def is_wrapped(self, key: str) -> bool:
        """Return whether a wrapper hides this tensor from transformers' loader."""
        if self._composite:
            return bool(_TORCH_WRAPPERS.search(key)) or key.startswith(
                ("module.", "base_model.", "pretrained_model.", "model.model.")
            )
        return self(key)[0] in self._architecture.tensors and self(key) != super().__call__(key)

    def _spellings(self, key: str) -> Iterator[str]:
        """Yield the names that a key may have in the stock model, the likeliest first."""
        for inner in self._unwrapped(key):
            yield inner
            yield self._placed(inner)
        if self._outer_renamings:
            for inner in self._unwrapped(key):
                yield from self._unwrapped(rename_source_key(inner, self._outer_renamings, [])[0])

    def _unwrapped(self, key: str) -> list[str]:
        """Return the key less none, one and more of the holders that it starts with."""
        parts = key.split(".")
        depth = len(list(itertools.takewhile(self._holders.__contains__, parts[:-1])))
        return [".".join(parts[start:]) for start in range(depth + 1)]

    def _bare(self, key: str) -> str:
        return self._unwrapped(key)[-1]

    def _placed(self, key: str) -> str:
        """Return the key with the stock model's holders in place of those that it has."""
        owner, dot, rest = self._bare(key).partition(".")
        return self._paths.get(owner, owner) + dot + rest

    def _predicts_ahead(self, name: str) -> bool:
        """Return whether a tensor is in one of the extra layers of multi-token prediction."""
        config = self._architecture.model.config.get_text_config()
        layer = re.match(r"[^.]+\.(\d+)\.", self._bare(name))
        count = getattr(config, "num_hidden_layers", None)
        if not layer or not count or int(layer[1]) < count:
            return False
        declared = getattr(config, "num_nextn_predict_layers", None) or 0
        return int(layer[1]) < count + declared or not self._architecture.without_stale([name])


def _of_kind(mapping: list[Any], kind: type) -> list[Any]:
    return [entry for entry in mapping if isinstance(entry, kind)]
