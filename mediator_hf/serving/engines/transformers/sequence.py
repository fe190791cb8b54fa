"""Hold the state of one answer, which outlives a move from the batch to generate()."""

from collections.abc import Callable
from typing import Any

import torch

from mediator_hf.serving.engines.engine import Generation

# A token, a failure, or None at the end.
Output = int | Exception | None


class Sequence:
    """One answer that an engine's thread writes. `send` passes each output to the event loop."""

    def __init__(
        self, generation: Generation, device: torch.device, send: Callable[[Output], Any]
    ) -> None:
        self.generation, self.send = generation, send
        self.written: list[int] = []
        # Set by whichever side ends the answer first.
        self.over = False
        # With a shared generator, neighbours would change what it draws.
        self.generator = torch.Generator(device)
        if generation.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(generation.seed)

    @property
    def tokens(self) -> list[int]:
        return self.generation.prompt + self.written

    @property
    def length(self) -> int:
        return len(self.generation.prompt) + len(self.written)

    @property
    def remaining(self) -> int:
        return self.generation.max_new_tokens - len(self.written)

    def write(self, token: int) -> None:
        """Add and send a token, and end the answer if that was its last."""
        self.written.append(token)
        self.send(token)
        if token in self.generation.end_tokens or not self.remaining:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        """End the answer, with an error if one is given. Only the first call counts."""
        if not self.over:
            self.over = True
            self.send(error)
