"""Pick one answer's next token as generate() would, whatever else is in the batch."""

from typing import Any

import torch
import transformers
from torch import Tensor

from mediator_hf.runtime.row_settings import PENALTIES, WARPERS, processors
from mediator_hf.serving.api.settings import NEUTRAL

from .processors import SomeTokenIsLeft, added_steps
from .sequence import Sequence

KNOWN = {"do_sample", "sequence_bias", "bad_words_ids", "min_new_tokens", "suppress_tokens"}
KNOWN |= {*PENALTIES, *WARPERS}


def can_sample(settings: dict[str, Any]) -> bool:
    """Return whether a Sampler does all that these settings ask for."""
    return all(name in KNOWN or value == NEUTRAL.get(name) for name, value in settings.items())


class Sampler:
    """The processors of one sequence's settings, and the tokens that they look back on."""

    def __init__(self, sequence: Sequence, device: torch.device) -> None:
        generation, settings = sequence.generation, sequence.generation.settings
        self.sequence, self.samples = sequence, bool(settings["do_sample"])
        ends = torch.tensor(generation.end_tokens, dtype=torch.long, device=device)

        # The steps are in the order in which generate() applies them.
        self.steps = []
        if biases := settings.get("sequence_bias"):
            self.steps.append(transformers.SequenceBiasLogitsProcessor(biases))
        self.steps += processors(settings, PENALTIES)
        if banned := settings.get("bad_words_ids"):
            self.steps.append(transformers.NoBadWordsLogitsProcessor(banned, ends))
        if (shortest := settings.get("min_new_tokens")) and len(ends):
            length = len(generation.prompt) + shortest
            self.steps.append(transformers.MinLengthLogitsProcessor(length, ends, device))
        if suppressed := settings.get("suppress_tokens"):
            self.steps.append(transformers.SuppressTokensLogitsProcessor(suppressed, device))
        self.steps += added_steps(sequence)
        if self.steps or self.samples:
            self.steps.append(SomeTokenIsLeft(generation))
        if self.samples:
            self.steps += processors(settings, WARPERS)
        self.ids = torch.tensor([sequence.tokens], device=device)

    def __call__(self, scores: Tensor) -> int:
        """Return the next token, given the model's `scores` [1, vocabulary]."""
        self.sequence.note_logits(scores[0])
        for step in self.steps:
            scores = step(self.ids, scores)
        if self.samples:
            token = torch.multinomial(scores.softmax(-1), 1, generator=self.sequence.generator)
        else:
            token = scores.argmax(-1, keepdim=True)
        if self.steps:
            self.ids = torch.cat([self.ids, token], dim=1)
        return int(token)
