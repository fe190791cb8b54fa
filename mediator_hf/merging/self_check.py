"""Reloads a finished merge, and compares each expert with the original as its user would run it.

Compression lies between our reading of the expert and the weights that were stored, and fidelity
measures that. On either side of it nothing may differ: the original must equal our reading, and
the reloaded model must equal its stored weights.
"""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import logging

from mediator_hf.checkpoints.checkpoint import Origin
from mediator_hf.checkpoints.originals import NotLoadableError, original_logits
from mediator_hf.checkpoints.streaming import Reader, streamed_model
from mediator_hf.devices import free_memory
from mediator_hf.heap import release_memory
from mediator_hf.job.context import Job
from mediator_hf.notes import Note, one_line
from mediator_hf.progress import no_library_bars, part, stage, track
from mediator_hf.prompts import Example, encode
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.report import Report
from mediator_hf.repository.shards import weight_bytes
from mediator_hf.repository.tensors import StoredWeights
from mediator_hf.repository.writer import with_delta
from mediator_hf.runtime.errors import DataError
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .text_check import different_reading

TEXT = (
    "Anna has 12 apples and gives 5 to Tom. How many are left? Explain it, then write it in Python."
)
TOKENS = 64
# Larger models run in their own 16 bits, from mapped files, and so need a wider tolerance.
LARGEST_IN_FLOAT32 = 400_000_000
# Of the merge's size, the memory that loading and running one model takes.
MEMORY_FACTOR = 1.5
# KL a token.
TOLERANCE_FLOAT32, TOLERANCE_16_BITS = 1e-4, 0.03
# The first token and some special ones soak up attention, with activations so large that in 16 bits
# the scores after them are mostly rounding. So this many of the worst positions do not count.
SINKS_IN_16_BITS = 3
# The warnings that already say that an expert reads text otherwise.
TOKENIZER_KINDS = ("tokenizer", "added_words")


class SelfCheck:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.report = job, report
        self.weights = StoredWeights(MergedRepository(job.folder))
        self.config = self.weights.config
        self.trust = {"trust_remote_code": job.options.trust_remote_code}
        self.tokenizer = AutoTokenizer.from_pretrained(job.folder, config=self.config, **self.trust)
        self.vocabulary = self.tokenizer.get_vocab()
        small = job.pool.model_bytes <= LARGEST_IN_FLOAT32 * job.pool.dtype.itemsize
        self.dtype = torch.float32 if small else job.pool.dtype
        self.tolerance, self.sinks = (
            (TOLERANCE_FLOAT32, 0)
            if self.dtype == torch.float32
            else (TOLERANCE_16_BITS, SINKS_IN_16_BITS)
        )

    def run(self) -> None:
        job = self.job
        origins = {name: own.origin for name, own in job.pool.experts.items() if own.origin}
        tokens, vocabularies = {}, {}
        for name, origin in origins.items():
            own = origin.load_tokenizer()
            self._check_text(name, own)
            tokens[name], vocabularies[name] = self._tokens(name, own), own.get_vocab()
        # The merge and the originals are in memory one at a time.
        widening = self.dtype.itemsize / job.pool.dtype.itemsize
        if (needed := MEMORY_FACTOR * weight_bytes(job.folder) * widening) >= free_memory():
            cause = f"that takes {needed / 1e9:.0f} GB of free memory"
            return self._unchecked("the experts", [], cause)
        with part(0, 0.5):
            stored = self._check_reloaded(tokens)
        with part(0.5, 1):
            for name in track(list(origins)):
                release_memory(job.pool.model_bytes)
                self._check_original(
                    name, origins[name], tokens[name], vocabularies[name], stored.get(name)
                )
        return None

    def _warn(self, name: str, text: str) -> None:
        self.report.warnings.append(Note(text, "self_check", [name]))

    def _unchecked(self, who: str, names: list[str], cause: str) -> None:
        text = f"The scores of {who} were not compared with the original's: {cause}."
        self.report.notes.append(Note(text, "unchecked", names))

    def _check_text(self, name: str, own: Any) -> None:
        def says_so(note: Note) -> bool:
            return note.kind in TOKENIZER_KINDS and name in note.experts

        if any(map(says_so, self.report.warnings)):
            return
        form = self.config.prompt_forms[self.config.expert_names.index(name)]
        examples, rows = self.job.examples.get(name, []), self.config.vocab_size
        if example := different_reading(own, self.tokenizer, rows, form, examples):
            self.report.notes = [note for note in self.report.notes if not says_so(note)]
            self._warn(name, f"{name} does not read text as it did alone. {example}")

    def _known(self, name: str, logits: Tensor) -> dict[str, int]:
        """The ids of the tokens that have a score on the expert's route."""
        spans = self.job.pool.experts[name].unknown_tokens
        rows = min(self.config.vocab_size, logits.shape[-1])
        hidden = {token for span in spans for token in range(*span)}
        return {t: n for t, n in self.vocabulary.items() if n < rows and n not in hidden}

    def _ids(self, tokens: list[str]) -> Tensor:
        return torch.tensor([[self.vocabulary[token] for token in tokens]])

    def _compare(
        self, name: str, tokens: list[str], scored: list[str], scores: dict[str, Tensor]
    ) -> None:
        first, second = scores.values()
        if example := self._difference(first, second, tokens, scored, *scores):
            text = f"{name} differs in a way that compression does not explain. {example}"
            self._warn(name, text)

    def _routed_logits(self, tokens: dict[str, list[str]]) -> dict[str, Tensor]:
        model = MediatorForCausalLM.from_pretrained(self.job.folder, dtype=self.dtype, **self.trust)
        return {name: model(self._ids(own), route=name).logits[0] for name, own in tokens.items()}

    def _check_reloaded(self, tokens: dict[str, list[str]]) -> dict[str, Tensor]:
        """Returns the scores of the stored weights, where those should be the expert's own."""
        job, exact = self.job, {}
        for name, routed in track(list(self._routed_logits(tokens).items())):
            release_memory(job.pool.model_bytes)
            ids, known = self._ids(tokens[name]), self._known(name, routed)
            stored = self._logits(partial(_stored_weight, self.weights, name), ids)
            columns = [*known.values()]
            scores = {
                "its stored weights": stored[:, columns],
                "the reloaded model": routed[:, columns],
            }
            self._compare(name, tokens[name], list(known), scores)
            if job.options.recipe == "lossless" and job.pool.dtype == torch.float32:
                exact[name] = stored
        return exact

    def _check_original(
        self,
        name: str,
        origin: Origin,
        tokens: list[str],
        vocabulary: dict[str, int],
        stored: Tensor | None,
    ) -> None:
        read = self._logits(self.job.pool.experts[name].read, self._ids(tokens))
        known = self._known(name, read)
        if stored is not None:
            columns = [*known.values()]
            scores = {"its own weights": read[:, columns], "the stored ones": stored[:, columns]}
            self._compare(name, tokens, list(known), scores)
        try:
            alone = original_logits(
                origin, self.dtype, torch.tensor([[vocabulary[token] for token in tokens]])
            )[0]
        except NotLoadableError as error:
            return self._unchecked(name, [name], _cause(error))
        shared = {t: n for t, n in vocabulary.items() if t in known and n < alone.shape[-1]}
        read = read[:, [known[token] for token in shared]]
        scores = {"the original": alone[:, [*shared.values()]], "the merge": read}
        return self._compare(name, tokens, list(shared), scores)

    def _tokens(self, name: str, own: Any) -> list[str]:
        """A public text in the expert's own template, and its added tokens, whose rows are new."""
        example = Example(prompt=TEXT)
        if own.chat_template:
            example = Example(messages=({"role": "user", "content": TEXT},))
        try:
            ids = encode(example, own).prompt
        except DataError:
            ids = own.encode(TEXT)
        tokens = [*own.convert_ids_to_tokens(ids), *list(own.get_added_vocab())[-4:]]
        unknown, ours = self.job.pool.experts[name].unknown_tokens, self.vocabulary
        return [
            token
            for token in tokens
            if ours.get(token, sys.maxsize) < self.config.vocab_size
            if not any(start <= ours[token] < stop for start, stop in unknown)
        ][-self.job.context_length(TOKENS) :]

    def _logits(self, read: Reader, ids: Tensor) -> Tensor:
        job = self.job
        return streamed_model(job.pool.config, read, job.device)(ids.to(job.device)).logits[0].cpu()

    def _difference(
        self, first: Tensor, second: Tensor, read: list[str], names: list[str], *who: str
    ) -> str | None:
        """The token on which two sets of scores differ most, if they differ."""
        first, second = first.float().log_softmax(-1), second.float().log_softmax(-1)
        divergences = (first.exp() * (first - second)).sum(-1).nan_to_num(torch.inf, torch.inf)
        worst = divergences.argsort(descending=True)[: self.sinks]
        divergences[worst[divergences[worst].isfinite()]] = 0
        if divergences.mean() <= self.tolerance:
            return None
        place = int(divergences.argmax())
        first, second = first[place].exp(), second[place].exp()
        token = int((first - second).abs().nan_to_num(1.0).argmax())
        before = one_line(self.tokenizer.convert_tokens_to_string(read[: place + 1])[-40:])
        return (
            f"After {before!r}, the token {names[token]!r} gets {first[token]:.2%} from {who[0]} "
            f"and {second[token]:.2%} from {who[1]}."
        )


def _cause(error: Exception) -> str:
    """Without the words that may be local paths, since the report is published."""
    return re.sub(r"\S*[/\\]\S*", "...", one_line(str(error), 200)).rstrip(".:") or repr(error)


def _stored_weight(weights: StoredWeights, expert: str, name: str) -> Tensor:
    centre, delta = weights.centre(name), weights.delta(expert, name)
    return centre if delta is None else with_delta(centre, delta, centre.device)


@contextmanager
def _quietly() -> Iterator[None]:
    """What the libraries say of the originals is not about the merge."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), no_library_bars():
            yield
    finally:
        logging.set_verbosity(verbosity)


def self_check(job: Job, report: Report) -> None:
    """Add a warning to the report for each expert that the merge in the job's folder gets wrong."""
    with (
        job.timed("check"),
        stage("check", "Checking the result"),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        _quietly(),
    ):
        try:
            SelfCheck(job, report).run()
        except Exception as error:
            # Hours of work must not go with it, but it may mean that the merge is unusable.
            text = f"The merge could not be reloaded and checked: {_cause(error)}."
            report.warnings.append(Note(text, "self_check"))
