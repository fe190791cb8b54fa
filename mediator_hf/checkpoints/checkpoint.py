"""What the rest of the package sees of one input model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Origin:
    """An input's own files, for running it as its user would."""

    folder: Path
    # A fresh copy of its tokenizer, with its parent's files in place of any that it lacks.
    load_tokenizer: Callable[[], PreTrainedTokenizerBase] = field(repr=False)
    parent: "Origin | None" = None  # what an adapter was applied to
    # False if from_pretrained(folder) would miss its weights, or add a leftover adapter to them.
    loads_as_saved: bool = True

    @property
    def is_adapter(self) -> bool:
        return self.parent is not None


@dataclass(kw_only=True, eq=False)
class Checkpoint(ABC):
    """A model in the pool's names, shapes and token ids. A subclass need only define `read`."""

    origin: Origin | None = None
    hub_id: str | None = None
    revision: str | None = None
    license: str | None = None
    chat_template: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # the settings that it sets
    end_tokens: list[int] = field(default_factory=list)  # its main one first
    unknown_tokens: list[tuple[int, int]] = field(default_factory=list)  # half-open ranges
    # By the base's spelling of a start token, the spelling that this model reads it as.
    respelt_tokens: dict[str, str] = field(default_factory=dict)

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Load one tensor onto the CPU. The caller must not change it."""

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """fp32 (left, right) with read(name) == base.read(name) + left @ right, if it has any."""
        return None
