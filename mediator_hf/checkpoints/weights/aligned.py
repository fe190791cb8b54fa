"""Read every input in the merged vocabulary, and refuse values that are not finite."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from mediator_hf.checkpoints.checkpoint import Checkpoint
from mediator_hf.checkpoints.input_model import BASE
from mediator_hf.checkpoints.tokenizers.vocabulary import Vocabulary, VocabularyTensor
from mediator_hf.runtime.errors import CheckpointError

from .full_checkpoint import Weights


class Alignment:
    """This holds all the inputs, because a row that one lacks is filled from the others."""

    def __init__(
        self, weights: Mapping[str, Weights], vocabulary: Vocabulary, vocabulary_tensors: list[str]
    ) -> None:
        self._weights, self._vocabulary = weights, vocabulary
        self._checked: set[tuple[str, str]] = set()
        self._by_token = {
            name: VocabularyTensor(vocabulary, functools.partial(self._read_original, name=name))
            for name in vocabulary_tensors
        }

    def read(self, owner: str, name: str) -> Tensor:
        if name in self._by_token:
            return self._by_token[name].read(owner)
        return self._read_original(owner, name)

    def factors(self, owner: str, name: str) -> tuple[Tensor, Tensor] | None:
        """Return an adapter's factors in the merged vocabulary, if its tokens are the base's."""
        factors = self._weights[owner].factors(name)
        if factors is None:
            return None
        left, right = (_finite(factor, owner, name) for factor in factors)
        if name not in self._by_token:
            return left, right
        rows = self._vocabulary.rows[owner]
        if not rows.equal(self._vocabulary.rows[BASE]):
            return None
        # Rows that both lack are filled alike, so they differ by nothing.
        return left[rows] * (rows >= 0).unsqueeze(1), right

    def inherits(self, owner: str, name: str) -> bool:
        """Return whether an adapter leaves a tensor alone, and aligning it does too."""
        is_moved = name in self._by_token and not all(
            map(self._vocabulary.is_unchanged, (owner, BASE))
        )
        return self._weights[owner].inherits(name) and not is_moved

    def _read_original(self, owner: str, name: str) -> Tensor:
        tensor = self._weights[owner].read(name)
        if (owner, name) not in self._checked:
            _finite(tensor, owner, name)
            self._checked.add((owner, name))
        return tensor


@dataclass(kw_only=True, eq=False)
class AlignedCheckpoint(Checkpoint):
    """This is one input of an `Alignment`. Only an adapter of the base has factors."""

    name: str
    alignment: Alignment = field(repr=False)
    adapts_base: bool = False

    def read(self, name: str) -> Tensor:
        return self.alignment.read(self.name, name)

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        return self.alignment.factors(self.name, name) if self.adapts_base else None

    def inherits(self, name: str) -> bool:
        return self.name == BASE or (self.adapts_base and self.alignment.inherits(self.name, name))


def _finite(tensor: Tensor, owner: str, name: str) -> Tensor:
    # The extremes carry any NaN or infinity, and finding them allocates nothing.
    checkable = tensor.is_floating_point() and tensor.numel()
    if checkable and not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise CheckpointError(f"{owner}: the tensor {name} holds NaN or infinity")
    return tensor
