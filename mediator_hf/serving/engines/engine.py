"""Define what the server asks of an engine: the tokens of one fully specified answer."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from torch import Tensor

from mediator_hf.exporting.manifest import mix_adapter_name
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.routes import Route

if TYPE_CHECKING:
    from mediator_hf.serving.structured.grammar import Grammar


class ScoredToken(int):
    """A token with its `logprob`, and the likeliest tokens in its place with theirs, as `top`.

    These are the model's own, before any temperature, penalty, bias or grammar.
    """

    logprob: float
    top: list[tuple[int, float]]

    def __new__(cls, token: int, logprob: float, top: Iterable[tuple[int, float]]) -> Self:
        scored = super().__new__(cls, token)
        scored.logprob, scored.top = logprob, list(top)
        return scored


@dataclass(frozen=True)
class Generation:
    """A request after routing. Nothing in it is left to the model's defaults.

    Attributes:
        prompt: The token ids, in the lead expert's form.
        route: The route, which has one row.
        settings: The sampling and search settings, under the names that generate() gives them.
        stop: The server looks for these strings in the text, so an engine need not.
        frequency_penalty: This is taken from a token's score for each time that the answer has it.
        presence_penalty: This is taken once from the score of each token that the answer has.
        tuned_topic: The topic whose mix the route is, if it is one.
        grammar: Every token must be one that this allows.
        logprobs: If set, every token is a ScoredToken with so many of the likeliest.
    """

    prompt: list[int]
    route: Route
    max_new_tokens: int
    end_tokens: list[int]
    settings: dict[str, Any]
    stop: list[str]
    seed: int | None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    tuned_topic: str | None = None
    grammar: "Grammar | None" = None
    logprobs: int | None = None

    @property
    def expert(self) -> str:
        """The name of the lead expert."""
        return self.route.leaders[0]

    @property
    def weights(self) -> dict[str, float]:
        """The coefficient of each expert that has any, the largest first."""
        row = self.route.weights[0]
        used = {self.route.names[at]: float(row[at]) for at in row.nonzero()[:, 0].tolist()}
        return dict(sorted(used.items(), key=lambda pair: -pair[1]))

    def adapter_scales(self, engine: str) -> dict[str, float]:
        """Return the scale of each adapter of an export, by name. A mix has one adapter."""
        if self.tuned_topic is not None:
            return {mix_adapter_name(self.tuned_topic): 1.0}
        by_layer = self.route.coefficients[0].view(-1, len(self.route.names))
        differs = (by_layer != by_layer[0]).any(0).tolist()
        if names := [name for name, bad in zip(self.route.names, differs, strict=True) if bad]:
            raise OptionError(
                f"{engine} cannot run coefficients that differ by layer, as this route gives "
                f"{', '.join(names)}. Serve with --engine transformers."
            )
        return self.weights

    @property
    def is_penalised(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)


def weights_key(terms: Iterable[tuple[str, float | Tensor]]) -> bytes:
    """Return a digest of the weights that a route makes, by which an engine may key its caches.

    Each term is the hash of an expert's content, and its coefficient, or one for each layer. Names
    and positions play no part, so an expert that is replaced never meets its old cache.
    """
    tensors = [(content, torch.as_tensor(value, dtype=torch.float32)) for content, value in terms]
    used = sorted((content, value.flatten().tolist()) for content, value in tensors if value.any())
    return sha256(repr(used).encode()).digest()


class Engine(Protocol):
    """A source of tokens: transformers in this process, vLLM, or llama.cpp."""

    def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Yield each new token, the end token included.

        Closing the iterator abandons the answer. It raises OptionError if the request is at fault.
        """

    async def score(self, generation: Generation, positions: list[int]) -> list[ScoredToken]:
        """Return the prompt's tokens at these ascending positions, of which none is 0."""

    def close(self) -> None:
        """Release what the engine holds, once it has no answers left or the server has stopped."""
