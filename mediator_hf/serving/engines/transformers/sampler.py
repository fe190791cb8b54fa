"""Pick the next token of every answer in a batch, each as generate() would pick it alone.

The usual settings are applied to all rows at once, and the host waits for the device only to read
the tokens, and the logits of any row that wants log-probabilities.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.route_context import upload
from mediator_hf.runtime.row_settings import PENALTIES, WARPERS, processors
from mediator_hf.serving.api.settings import NEUTRAL

from .processors import NO_TOKEN_LEFT, added_steps
from .sequence import Sequence

KNOWN = {"do_sample", "sequence_bias", "bad_words_ids", "min_new_tokens", "suppress_tokens"}
KNOWN |= {*PENALTIES, *WARPERS}


def can_sample(settings: dict[str, Any]) -> bool:
    """Return whether a Sampler does all that these settings ask for."""
    return all(name in KNOWN or value == NEUTRAL.get(name) for name, value in settings.items())


class Sampler:
    """One sequence's settings, and the tokens `ids` [1, length] that they look back on.

    `values` has those of its penalties and warpers that do anything. The rarer settings are
    processors of this row alone: `biases` come before the repetition penalty, and `steps` after it.
    """

    def __init__(self, sequence: Sequence, device: torch.device) -> None:
        generation, settings = sequence.generation, sequence.generation.settings
        self.sequence, self.samples = sequence, bool(settings["do_sample"])
        ends = torch.tensor(generation.end_tokens, dtype=torch.long, device=device)
        kinds = PENALTIES | WARPERS if self.samples else PENALTIES
        # These refuse a bad value, which would otherwise fail the whole batch.
        processors(settings, kinds)
        self.values: dict[str, Any] = {
            name: type(neutral)(settings[name])
            for name, (_, neutral) in kinds.items()
            if settings.get(name) not in (None, neutral)
        }
        self.biases, self.steps = [], []
        if biases := settings.get("sequence_bias"):
            self.biases.append(transformers.SequenceBiasLogitsProcessor(biases))
        if size := self.values.get("no_repeat_ngram_size"):
            self.steps.append(transformers.NoRepeatNGramLogitsProcessor(size))
        if banned := settings.get("bad_words_ids"):
            self.steps.append(transformers.NoBadWordsLogitsProcessor(banned, ends))
        if (shortest := settings.get("min_new_tokens")) and len(ends):
            length = len(generation.prompt) + shortest
            self.steps.append(transformers.MinLengthLogitsProcessor(length, ends, device))
        if suppressed := settings.get("suppress_tokens"):
            self.steps.append(transformers.SuppressTokensLogitsProcessor(suppressed, device))
        self.steps += added_steps(sequence)
        self.ids = torch.tensor([sequence.tokens], device="cpu")


def next_tokens(samplers: list[Sampler], scores: Tensor) -> list[int | Exception]:
    """Return each row's token or its failure, given float32 `scores` [rows, vocabulary].

    This overwrites the scores.
    """
    failures: dict[int, Exception] = {}

    def process(row: int, steps: list[Any]) -> None:
        if not steps:
            return
        ids, found = upload(samplers[row].ids, scores.device), scores[row, None]
        try:
            for step in steps:
                found = step(ids, found)
            scores[row] = found[0]
        except Exception as error:
            failures.setdefault(row, error)

    def change(rows: list[int], function: Callable[[Tensor], Tensor]) -> None:
        if len(rows) == len(scores):
            scores.copy_(function(scores))
        elif rows:
            index = upload(torch.tensor(rows, device="cpu"), scores.device)
            scores[index] = function(scores[index])

    def apply(name: str, function: Callable[[list[Sampler], Tensor], Tensor]) -> None:
        rows = [row for row, sampler in enumerate(samplers) if name in sampler.values]
        change(rows, partial(function, [samplers[row] for row in rows]))

    _note_logits([sampler.sequence for sampler in samplers], scores)
    # This is the order in which generate() applies them.
    for row, sampler in enumerate(samplers):
        process(row, sampler.biases)
    apply("repetition_penalty", _penalise_repeats)
    for row, sampler in enumerate(samplers):
        process(row, sampler.steps)
    apply("temperature", _divide_by_temperature)
    has_token = scores.amax(-1).isfinite()
    apply("top_k", _keep_top_k)
    apply("top_p", _keep_top_p)
    apply("min_p", _keep_min_p)
    drawing = [row for row, sampler in enumerate(samplers) if sampler.samples]
    change(drawing, partial(_race, [samplers[row].sequence for row in drawing]))
    tokens = scores.argmax(-1).where(has_token, -1).cpu()
    for sampler, token in zip(samplers, tokens.view(-1, 1, 1), strict=True):
        sampler.ids = torch.cat([sampler.ids, token], dim=1)
    return [
        failures.get(row) or (OptionError(NO_TOKEN_LEFT) if token < 0 else token)
        for row, token in enumerate(tokens.tolist())
    ]


def _note_logits(sequences: list[Sequence], scores: Tensor) -> None:
    rows = [row for row, each in enumerate(sequences) if each.generation.logprobs is not None]
    if rows:
        on_host = scores[upload(torch.tensor(rows, device="cpu"), scores.device)].cpu()
        for row, logits in zip(rows, on_host, strict=True):
            sequences[row].note_logits(logits)


def _column(values: list[Any], scores: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return upload(torch.tensor(values, dtype=dtype, device="cpu"), scores.device)[:, None]


def _penalise_repeats(samplers: list[Sampler], scores: Tensor) -> Tensor:
    penalties = _column([sampler.values["repetition_penalty"] for sampler in samplers], scores)
    # A spare column takes the padding, and any token that the head does not have.
    spare, padded = scores.shape[1], pad(scores, (0, 1))
    ids = pad_sequence([sampler.ids[0] for sampler in samplers], True, spare).clamp(max=spare)
    ids = upload(ids, scores.device)
    seen = padded.gather(1, ids)
    penalised = torch.where(seen < 0, seen * penalties, seen / penalties)
    return padded.scatter_(1, ids, penalised)[:, :spare]


def _divide_by_temperature(samplers: list[Sampler], scores: Tensor) -> Tensor:
    return scores / _column([sampler.values["temperature"] for sampler in samplers], scores)


def _keep_top_k(samplers: list[Sampler], scores: Tensor) -> Tensor:
    places = [min(sampler.values["top_k"], scores.shape[1]) - 1 for sampler in samplers]
    lowest = scores.topk(max(places) + 1).values.gather(1, _column(places, scores, torch.long))
    return scores.masked_fill(scores < lowest, -torch.inf)


def _keep_top_p(samplers: list[Sampler], scores: Tensor) -> Tensor:
    tails = _column([1 - sampler.values["top_p"] for sampler in samplers], scores)
    ascending, order = scores.sort()
    in_tail = ascending.softmax(-1).cumsum(-1) <= tails
    in_tail[:, -1].fill_(False)
    return scores.masked_fill(in_tail.scatter(1, order, in_tail), -torch.inf)


def _keep_min_p(samplers: list[Sampler], scores: Tensor) -> Tensor:
    shares = _column([sampler.values["min_p"] for sampler in samplers], scores)
    probabilities = scores.softmax(-1)
    too_low = probabilities < shares * probabilities.amax(-1, keepdim=True)
    return scores.masked_fill(too_low, -torch.inf)


def _race(sequences: list[Sequence], scores: Tensor) -> Tensor:
    """Return numbers whose largest in each row is a draw from the softmax of its scores.

    torch.multinomial draws in this way, but takes one generator for all rows. Here a sequence with
    a seed gets its own noise, so it draws what it would in generate().
    """
    noise = torch.empty_like(scores)
    if unseeded := [each for each in sequences if each.generation.seed is None]:
        noise.exponential_(generator=unseeded[0].generator)
    for row, sequence in enumerate(sequences):
        if sequence.generation.seed is not None:
            noise[row].exponential_(generator=sequence.generator)
    return scores.softmax(-1) / noise
