"""What the server asks of an engine: the tokens of one fully specified answer."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from mediator_hf.runtime.routes import Route


@dataclass(frozen=True)
class Generation:
    """A request after routing. Nothing in it is left to the model's defaults.

    Attributes:
        prompt: Token ids, in the leading expert's form.
        route: A route of one row.
        settings: Sampling and search settings, under the names that generate() gives them.
        stop: The server looks for these in the text, so an engine need not.
        frequency_penalty: It is taken from a token's score for each time that the answer has it.
        presence_penalty: It is taken once from the score of each token that the answer has.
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

    @property
    def expert(self) -> str:
        """The name of the lead expert."""
        return self.route.leaders[0]

    @property
    def weights(self) -> dict[str, float]:
        """The coefficient of each expert that has any, the largest first."""
        pairs = zip(self.route.names, self.route.weights[0].tolist(), strict=True)
        return {name: weight for name, weight in sorted(pairs, key=lambda p: -p[1]) if weight}

    @property
    def is_penalised(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)


class Engine(Protocol):
    def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Each new token, the end token included. Closing the iterator abandons the answer.
        Raises OptionError if the request is at fault."""

    def close(self) -> None: ...
