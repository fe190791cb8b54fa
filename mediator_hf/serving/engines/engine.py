"""What the server asks of an engine: the tokens of one fully specified answer."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Generation:
    """A request after routing. Nothing in it is left to the model's defaults.

    Attributes:
        prompt: Token ids, in the leading expert's form.
        route: The weight of each expert that has any, the largest first. A stock model has none.
        expert: The name that leads the route.
        settings: Sampling and search settings, under the names that generate() gives them.
        stop: The server looks for these in the text, so an engine need not.
        frequency_penalty: It is taken from a token's score for each time that the answer has it.
        presence_penalty: It is taken once from the score of each token that the answer has.
    """

    prompt: list[int]
    route: dict[str, float]
    expert: str
    max_new_tokens: int
    end_tokens: list[int]
    settings: dict[str, Any]
    stop: list[str]
    seed: int | None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def is_penalised(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty)


class Engine(Protocol):
    def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Each new token, the end token included. Closing the iterator abandons the answer.
        Raises OptionError if the request is at fault."""

    def close(self) -> None: ...
