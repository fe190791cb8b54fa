"""Hold the state of one answer, which outlives a move from the batch to generate()."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.structured.grammar import Matcher

from .scoring import scored

# A token, a failure, or None at the end.
Output = int | Exception | None


class Sequence:
    """One answer that an engine's thread writes. `send` passes each output to the event loop.

    `matcher` has its place in its grammar, and `logprobs` those of its next token, if it has them.
    `release` lets go of its experts, once no thread runs it any more.
    """

    def __init__(
        self, generation: Generation, device: torch.device, send: Callable[[Output], Any]
    ) -> None:
        self.generation, self.send = generation, send
        self.release: Callable[[], object] = lambda: None
        self.written: list[int] = []
        self.matcher = None if generation.grammar is None else Matcher(generation.grammar)
        self.logprobs: Tensor | None = None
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

    def note_logits(self, logits: Tensor) -> None:
        """Take the model's `logits` [vocabulary] for the next token, before anything changes them.

        Only the first call for a token counts, since guidance runs the model a second time.
        """
        if self.generation.logprobs is not None and self.logprobs is None:
            self.logprobs = logits.float().log_softmax(0)

    def write(self, token: int) -> None:
        """Add and send a token, and end the answer if that was its last."""
        if self.matcher is not None:
            self.matcher.take(token)
        self.written.append(token)
        logprobs, self.logprobs = self.logprobs, None
        count = self.generation.logprobs or 0
        self.send(token if logprobs is None else scored(token, logprobs, count))
        if token in self.generation.end_tokens or not self.remaining:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        """End the answer, with an error if one is given. Only the first call counts."""
        if not self.over:
            self.over = True
            self.send(error)
