"""Define what the rest of the package sees of one input model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

# The self-check runs this many of the adapters that have the same `Origin.design`.
MOST_OF_ONE_DESIGN = 8


@dataclass(frozen=True)
class Origin:
    """This locates an input's original files, for running it as its user would.

    `load_tokenizer` returns a fresh copy of its tokenizer, with its parent's files in place of any
    that it lacks. `parent` is the model that an adapter was applied to. `loads_as_saved` is false
    if `from_pretrained(folder)` would miss its weights, or add a leftover adapter to them. Adapters
    have the same `design` if they differ in nothing but the values of their tensors.
    """

    folder: Path
    load_tokenizer: Callable[[], PreTrainedTokenizerBase] = field(repr=False)
    parent: "Origin | None" = None
    loads_as_saved: bool = True
    design: Hashable = field(default_factory=object, repr=False)

    @property
    def is_adapter(self) -> bool:
        return self.parent is not None


@dataclass(kw_only=True, eq=False)
class Checkpoint(ABC):
    """This is one model, read under the pool's tensor names, shapes and token ids.

    A subclass need only define `read`.
    """

    origin: Origin | None = None
    hub_id: str | None = None
    revision: str | None = None
    license: str | None = None
    chat_template: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)  # only the settings that the model sets
    end_tokens: list[int] = field(default_factory=list)  # its main one first
    unknown_tokens: list[tuple[int, int]] = field(default_factory=list)  # half-open ranges
    # This maps the base's spelling of a start token to the spelling that this model knows.
    respelt_tokens: dict[str, str] = field(default_factory=dict)

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """Load one tensor onto the CPU. The caller must not change it."""

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return an adapter's change to a matrix in fp32, or None if it has no low-rank form.

        The factors are shaped [rows, rank] and [rank, columns], and `read(name)` equals
        `base.read(name) + left @ right`.
        """
        return None

    def inherits(self, name: str) -> bool:
        """Return whether a tensor is known to be the base's, so that nobody need read it to see."""
        return False
