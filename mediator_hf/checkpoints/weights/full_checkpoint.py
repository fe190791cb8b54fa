"""Read a full checkpoint's tensors under their names in memory, as transformers would."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter, dot_natural_key

from mediator_hf.checkpoints.model.architecture import Architecture
from mediator_hf.checkpoints.problems import reading
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.wording import some

from .names import InputRenamer, Renamer
from .tensor_files import TensorFiles

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Weights(Protocol):
    """This reads one input's tensors in its original vocabulary.

    `headers` has a meta tensor for each name. Both names of a tied pair can be read.
    """

    headers: dict[str, Tensor]

    def read(self, name: str) -> Tensor:
        """Load one tensor onto the CPU."""

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return a matrix's change from the parent as low-rank factors, if it has that form."""

    def inherits(self, name: str) -> bool:
        """Return whether a tensor is read from the parent, with no change."""

    def same(self, name: str, other: str) -> bool:
        """Return whether two tensors are equal, so that they can be tied."""


class InputWeights(Weights, Protocol):
    """This adds what a trainer's files need beyond `Weights`.

    `left_out` has a reader for each tensor that was saved beside the language model. `may_tie` says
    whether a missing head is the embedding.
    """

    rename: InputRenamer
    may_tie: bool
    left_out: dict[str, Callable[[], Tensor]]


@dataclass
class Group:
    """This is a set of tensors on disk that convert together, such as one MoE layer's experts.

    `keys` maps each name on disk to the converter's pattern that it matched.
    """

    name: str
    converter: WeightConverter | None
    keys: dict[str, str | None] = field(default_factory=dict)

    def convert(self, model: PreTrainedModel, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Load the group's tensors, and return what they become by their names in memory."""
        if self.converter is None:
            key, *others = self.keys
            if others:
                raise CheckpointError(f"{key} and {others[0]} are both {self.name}")
            return {self.name: load(key)}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.name, key, pattern, load(key))
        results = converter.convert(self.name, model=model, config=model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }


class FullWeights:
    """This reads a model that was saved whole, and checks its headers when it is made."""

    def __init__(
        self,
        files: TensorFiles,
        architecture: Architecture,
        may_tie: bool,
        rename: Renamer | None = None,
    ) -> None:
        self._files, self._model, self.may_tie = files, architecture.model, may_tie
        self.headers: dict[str, Tensor] = {}
        self.left_out: dict[str, Callable[[], Tensor]] = {}
        self._origins: dict[str, tuple[Group, str]] = {}
        self._same: dict[tuple[str, str], bool] = {}
        rename = rename or Renamer(architecture)
        for group in groups(files.headers, rename):
            if rename.is_spare(group.name):
                self.left_out[group.name] = partial(files.read, next(iter(group.keys)))
                continue
            with reading(group.name):
                converted = group.convert(self._model, files.headers.__getitem__)
            self.headers |= converted
            self._origins |= {name: (group, name) for name in converted}
        for pair in architecture.aliases.items():
            for absent, present in (pair, pair[::-1]):
                if may_tie and absent not in self.headers and present in self.headers:
                    self.headers[absent] = self.headers[present]
                    self._origins[absent] = self._origins[present]
        check_headers(self.headers, architecture)

    def read(self, name: str) -> Tensor:
        group, stored_name = self._origins[name]
        return group.convert(self._model, self._files.read)[stored_name].contiguous()

    def factors(self, name: str) -> None:
        return None

    def inherits(self, name: str) -> bool:
        return False

    def same(self, name: str, other: str) -> bool:
        # Each adapter of this model asks again.
        if (name, other) not in self._same:
            is_one = self._origins[name] is self._origins[other]
            self._same[name, other] = is_one or torch.equal(self.read(name), self.read(other))
        return self._same[name, other]


class SavedWeights(FullWeights):
    """This reads a checkpoint as a trainer left it, which may wrap the model or add to it."""

    def __init__(
        self, files: TensorFiles, architecture: Architecture, may_tie: bool, saved: PreTrainedConfig
    ) -> None:
        self.rename = InputRenamer(architecture, saved, files.headers)
        super().__init__(files, architecture, may_tie, self.rename)
        self.is_wrapped = any(map(self.rename.is_wrapped, files.headers))


def groups(keys: Iterable[str], rename: Renamer) -> list[Group]:
    """Gather the names on disk into one group for each name in memory."""
    found: dict[str, Group] = {}
    # The natural order stacks MoE expert 2 before expert 10.
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename(key)
        group = Group(name, rename.converter(pattern) if pattern else None)
        found.setdefault(name, group).keys[key] = pattern
    return list(found.values())


def vocabulary_rows(headers: dict[str, Tensor], architecture: Architecture) -> int:
    return len(headers[architecture.vocabulary_tensors[0]])


def check_headers(headers: dict[str, Tensor], architecture: Architecture) -> None:
    """Require every tensor of the model and no other, each unquantized and of the right shape."""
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
