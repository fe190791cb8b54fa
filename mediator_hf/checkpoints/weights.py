"""A full checkpoint's tensors under their names in memory, as transformers would load them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ..runtime.errors import CheckpointError
from .architecture import Architecture
from .problems import reading, some
from .tensor_files import TensorFiles

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Weights(Protocol):
    """One input's tensors in its own vocabulary. Both names of a tied pair can be read."""

    headers: dict[str, Tensor]

    def read(self, name: str) -> Tensor: ...

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None: ...

    def same(self, name: str, other: str) -> bool: ...


class Renamer:
    """transformers' own mapping from names on disk to names in memory."""

    def __init__(self, architecture: Architecture) -> None:
        mapping = get_model_conversion_mapping(architecture.model)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        self._prefix = architecture.model.base_model_prefix
        self._tensors = architecture.tensors

    def __call__(self, key: str) -> tuple[str, str | None]:
        """The name in memory and, if the tensor must be converted, the pattern that says so."""
        name, pattern = rename_source_key(
            key, self._renamings, self._converters, self._prefix, self._tensors
        )
        return (
            (key, None) if name not in self._tensors and key in self._tensors else (name, pattern)
        )

    def converter(self, pattern: str) -> WeightConverter:
        return next(entry for entry in self._converters if pattern in entry.source_patterns)


@dataclass
class _Group:
    """Tensors on disk that are converted together, such as the experts of one MoE layer."""

    name: str
    converter: WeightConverter | None
    keys: dict[str, str | None] = field(default_factory=dict)


class FullWeights:
    def __init__(self, files: TensorFiles, architecture: Architecture, may_tie: bool) -> None:
        self._files, self._model = files, architecture.model
        self.headers: dict[str, Tensor] = {}
        self._origins: dict[str, tuple[_Group, str]] = {}
        for group in _groups(files, architecture):
            with reading(group.name):
                converted = self._convert(group, files.headers.__getitem__)
            self.headers |= converted
            self._origins |= {name: (group, name) for name in converted}
        for pair in architecture.aliases.items() if may_tie else ():
            for absent, present in (pair, pair[::-1]):
                if absent not in self.headers and present in self.headers:
                    self.headers[absent] = self.headers[present]
                    self._origins[absent] = self._origins[present]
        check_headers(self.headers, architecture)

    def read(self, name: str) -> Tensor:
        group, stored_name = self._origins[name]
        return self._convert(group, self._files.read)[stored_name].contiguous()

    def factors(self, name: str) -> None:
        return None

    def same(self, name: str, other: str) -> bool:
        return self._origins[name] is self._origins[other] or torch.equal(
            self.read(name), self.read(other)
        )

    def _convert(self, group: _Group, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            key, *others = group.keys
            if others:
                raise CheckpointError(f"{key} and {others[0]} are both {group.name}")
            return {group.name: load(key)}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.keys.items():
            converter.add_tensor(group.name, key, pattern, load(key))
        results = converter.convert(group.name, model=self._model, config=self._model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def _groups(files: TensorFiles, architecture: Architecture) -> list[_Group]:
    rename = Renamer(architecture)
    groups: dict[str, _Group] = {}
    # The natural order stacks MoE expert 2 before expert 10.
    for key in sorted(files.headers, key=dot_natural_key):
        name, pattern = rename(key)
        group = _Group(name, rename.converter(pattern) if pattern else None)
        groups.setdefault(name, group).keys[key] = pattern
    return list(groups.values())


def vocabulary_rows(headers: dict[str, Tensor], architecture: Architecture) -> int:
    return len(headers[architecture.vocabulary_tensors[0]])


def check_headers(headers: dict[str, Tensor], architecture: Architecture) -> None:
    """Every tensor of the model, and no other, with its shape and unquantized."""
    expected = architecture.tensors
    faults = []
    if extra := architecture.without_stale(headers.keys() - expected.keys()):
        faults.append(f"has tensors that the architecture has no place for: {some(extra)}")
    if missing := [name for name in expected if name not in headers]:
        faults.append(f"lacks the tensors {some(missing)}")
    else:
        rows = vocabulary_rows(headers, architecture)
        if misshapen := [
            f"{name} is {list(headers[name].shape)}, not {list(shape)}"
            for name, shape in architecture.shapes(rows, tied=False).items()
            if headers[name].shape != shape
        ]:
            faults.append(f"has tensors of the wrong shape: {some(misshapen, 2)}")
        if quantized := [
            f"{name} is {headers[name].dtype}"
            for name, tensor in expected.items()
            if tensor.is_floating_point() and headers[name].dtype not in _FLOATS
        ]:
            faults.append(f"is quantized ({some(quantized, 1)}); supply 16- or 32-bit weights")
    if faults:
        raise CheckpointError("\n".join(faults))
