"""What both routers share: reading a prompt, and turning its features into a route."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .delta import Pinned
from .framing import content


class Router(Pinned):
    """Classifies a prompt by the centre's hidden states after a few layers.

    `settings` is the config's `router` entry: the `kind`; how many `layers` to run; the `window` of
    last tokens to read; the `frames` and `padding` to strip; the tokens to `lead` with; and the
    indices of the experts that are its `classes`.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type["Router"]]] = {}

    def __init_subclass__(cls) -> None:
        Router.kinds[cls.kind] = cls

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__()
        self.settings = settings

    def allocate(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def tokens(self, prompt: list[int]) -> list[int]:
        """The ids to run for a prompt; none if it has no content."""
        settings = self.settings
        words = content(prompt, settings["frames"], settings["padding"])[-settings["window"] :]
        return settings["lead"] + words if words else []

    def pool(self, states: Tensor) -> Tensor:
        """One prompt's features from its hidden states [tokens, hidden]."""
        raise NotImplementedError

    def decide(
        self, features: Tensor, fallback: Tensor, top_k: int, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Weights and probabilities [batch, experts]. `fallback` is one-hot over the experts."""
        raise NotImplementedError

    def spread(self, by_class: Tensor, fallback: Tensor, absent: float = 0.0) -> Tensor:
        """Put columns by class into columns by expert."""
        by_expert = by_class.new_full((len(by_class), len(fallback)), absent)
        by_expert[:, self.settings["classes"]] = by_class
        return by_expert
