"""Provide the steps on an answer's scores that generate() lacks."""

import torch
from torch import Tensor
from transformers import LogitsProcessor

from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.route_context import upload
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.structured.grammar import Matcher

from .sequence import Sequence

NO_TOKEN_LEFT = "generation_config: These settings leave no token to draw."


class AdditivePenalties(LogitsProcessor):
    """OpenAI's penalties. They count the tokens of the answer, and not those of the prompt."""

    def __init__(self, generation: Generation) -> None:
        self.start = len(generation.prompt)
        self.frequency, self.presence = generation.frequency_penalty, generation.presence_penalty

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        written = input_ids[:, self.start :]
        ones = torch.ones_like(written, dtype=scores.dtype)
        counts = torch.zeros_like(scores).scatter_add_(1, written, ones)
        return scores - self.frequency * counts - self.presence * counts.clamp(max=1)


class GrammarMask(LogitsProcessor):
    """A ban on the tokens that an answer's grammar does not allow next."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        allowed = upload(self.matcher.allowed()[: scores.shape[-1]], scores.device)
        return scores.masked_fill(~allowed, -torch.inf)


class SomeTokenIsLeft(LogitsProcessor):
    """A check that the settings have not banned every token.

    Otherwise argmax would pick a banned one, and on a GPU a draw would end the process.
    """

    def __init__(self, generation: Generation) -> None:
        settings = generation.settings
        self.temperature = settings["temperature"] if settings["do_sample"] else 1.0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not (scores.max() / self.temperature).isfinite():
            raise OptionError(NO_TOKEN_LEFT)
        return scores


def added_steps(sequence: Sequence) -> list[LogitsProcessor]:
    """Return the processors for a sequence's penalties and its grammar, if it has any."""
    steps = []
    if sequence.generation.is_penalised:
        steps.append(AdditivePenalties(sequence.generation))
    if sequence.matcher is not None:
        steps.append(GrammarMask(sequence.matcher))
    return steps
