"""Compare each expert with the original as its user would run it, and then with the result.

Compression lies between our reading of the expert and the weights that were stored, and fidelity
measures that. On either side of it nothing may differ: the original must equal our reading, which
is checked before the work, and the reloaded model must equal its stored weights.
"""

import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import logging

from mediator_hf.checkpoints.checkpoint import MOST_OF_ONE_DESIGN, Checkpoint, Origin
from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.checkpoints.originals import NotLoadableError, original_logits
from mediator_hf.checkpoints.tokenizers.splitting import split
from mediator_hf.devices import free_memory
from mediator_hf.heap import release_memory
from mediator_hf.job.context import Job
from mediator_hf.notes import Note, one_line
from mediator_hf.options import FEW_EXPERTS
from mediator_hf.progress import no_library_bars, stage, track
from mediator_hf.prompts import Example, encode
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.storage.shards import weight_bytes
from mediator_hf.repository.storage.staging import ResumableError
from mediator_hf.repository.storage.tensors import StoredWeights
from mediator_hf.repository.writer import with_delta
from mediator_hf.runtime.errors import CheckpointError, DataError

from .losses import refuse_losses
from .text_check import public_texts

TEXT = (
    "Anna has 12 apples and gives 5 to Tom. How many are left? Explain it, then write it in Python."
)
TOKENS = 64
# Larger models run in their own 16 bits, from mapped files, and so need a wider tolerance.
LARGEST_IN_FLOAT32 = 400_000_000
# Loading and running a model takes this many times its size in memory.
MEMORY_FACTOR = 1.5
# These limit the mean KL divergence of a token.
TOLERANCE_FLOAT32, TOLERANCE_16_BITS = 1e-4, 0.03
# The first token and some special ones soak up attention, with activations so large that in 16 bits
# the scores after them are mostly rounding. So this many of the worst positions do not count.
SINKS_IN_16_BITS = 3


class SelfCheckError(ResumableError, CheckpointError):
    """An expert does not come out of the merge as it went in."""


def checked_origins(experts: Mapping[str, Checkpoint]) -> dict[str, Origin]:
    """Return the origin of each expert to run. A few adapters stand for all of their design."""
    origins, seen = {}, Counter[Hashable]()
    for name, expert in experts.items():
        if expert.origin and seen[expert.origin.design] < MOST_OF_ONE_DESIGN:
            origins[name] = expert.origin
            seen[expert.origin.design] += 1
    return origins


class SelfCheck:
    """The comparisons for one job. `notes` gathers what differs, and what was not compared."""

    def __init__(self, job: Job) -> None:
        self.job, self.tokenizer = job, job.pool.tokenizer
        self.notes: list[Note] = []
        self.trust = {"trust_remote_code": job.options.trust_remote_code}
        self.vocabulary = self.tokenizer.get_vocab()
        self.origins = checked_origins(job.pool.experts)
        small = job.pool.model_bytes <= LARGEST_IN_FLOAT32 * job.pool.dtype.itemsize
        self.dtype = torch.float32 if small else job.pool.dtype
        self.tolerance, self.sinks = (
            (TOLERANCE_FLOAT32, 0)
            if self.dtype == torch.float32
            else (TOLERANCE_16_BITS, SINKS_IN_16_BITS)
        )

    def check_originals(self) -> None:
        """Compare each expert, as transformers or PEFT loads it, with our reading of it."""
        experts = self.job.pool.experts.values()
        if skipped := sum(expert.origin is not None for expert in experts) - len(self.origins):
            text = (
                f"The self-check ran {len(self.origins):,} experts. The other {skipped:,} differ "
                "from one of those only in the values of their tensors."
            )
            self.notes.append(Note(text, "sampled_check"))
        if self._has_room(self.job.pool.model_bytes, "the experts", "the originals'"):
            for name in track(list(self.origins)):
                release_memory(self.job.pool.model_bytes)
                self._check_original(name, self.origins[name])

    def check_folder(self, tokenizer: Any) -> None:
        """Compare the reloaded repository with its stored weights and `tokenizer`."""
        job = self.job
        weights = StoredWeights(MergedRepository(job.folder))
        reloaded = AutoTokenizer.from_pretrained(job.folder, config=weights.config, **self.trust)
        texts = public_texts(tokenizer, tokenizer)
        if split(reloaded, texts) != split(tokenizer, texts):
            text = "The merged tokenizer splits text differently once it is saved and loaded."
            self.notes.append(Note(text, "self_check"))
        # Of many experts, only those that are run are loaded.
        loaded, is_paged = weight_bytes(job.folder), len(weights.config.experts) - 1 > FEW_EXPERTS
        if is_paged:
            idle = {e.id for e in weights.config.experts if e.name not in self.origins}
            files = weights.merged.source.expert_and_router_files.items()
            loaded -= sum(weights.merged.source.sizes[name] for name, id_ in files if id_ in idle)
        if self._has_room(loaded, "the reloaded model", "its stored weights'"):
            self._check_reloaded(weights, is_paged)

    def _has_room(self, model_bytes: int, whose: str, with_what: str) -> bool:
        needed = MEMORY_FACTOR * model_bytes * self.dtype.itemsize / self.job.pool.dtype.itemsize
        if not (has_room := needed < free_memory()):
            cause = f"that takes {needed / 1e9:.0f} GB of free memory"
            self._unchecked(whose, with_what, [], cause)
        return has_room

    def _unchecked(self, whose: str, with_what: str, names: list[str], cause: str) -> None:
        text = f"The scores of {whose} were not compared with {with_what}: {cause}."
        self.notes.append(Note(text, "unchecked", names))

    def _known(self, name: str, logits: Tensor) -> dict[str, int]:
        """Return, by token, the ids that have a score on the expert's route."""
        spans = self.job.pool.experts[name].unknown_tokens
        rows = min(self.job.embedding_rows, logits.shape[-1])
        hidden = {token for span in spans for token in range(*span)}
        return {
            token: index
            for token, index in self.vocabulary.items()
            if index < rows and index not in hidden
        }

    def _ids(self, tokens: list[str]) -> Tensor:
        return torch.tensor([[self.vocabulary[token] for token in tokens]])

    def _compare(
        self, name: str, tokens: list[str], scored: list[str], scores: dict[str, Tensor]
    ) -> None:
        """Make a note if the two `scores`, each [tokens, scored] under its title, differ."""
        first, second = scores.values()
        if example := self._difference(first, second, tokens, scored, *scores):
            text = f"{name} differs in a way that compression does not explain. {example}"
            self.notes.append(Note(text, "self_check", [name]))

    def _routed_logits(self, model: MediatorForCausalLM, name: str, ids: Tensor) -> Tensor:
        return model(ids, route=name).logits[0]

    def _check_reloaded(self, weights: StoredWeights, is_paged: bool) -> None:
        job, memory = self.job, math.inf if is_paged else None
        model = MediatorForCausalLM.from_pretrained(
            job.folder, dtype=self.dtype, expert_memory=memory, **self.trust
        )
        for name, origin in track(list(self.origins.items())):
            release_memory(job.pool.model_bytes)
            ids = self._ids(tokens := self._tokens(name, origin.load_tokenizer()))
            routed = self._routed_logits(model, name, ids)
            known = self._known(name, routed)
            columns = [*known.values()]
            stored = self._logits(partial(_stored_weight, weights, name), ids)[:, columns]
            scores = {"its stored weights": stored, "the reloaded model": routed[:, columns]}
            self._compare(name, tokens, list(known), scores)
            if job.options.recipe == "lossless" and job.pool.dtype == torch.float32:
                read = self._logits(job.pool.experts[name].read, ids)[:, columns]
                scores = {"its own weights": read, "the stored ones": stored}
                self._compare(name, tokens, list(known), scores)

    def _check_original(self, name: str, origin: Origin) -> None:
        tokenizer = origin.load_tokenizer()
        tokens, vocabulary = self._tokens(name, tokenizer), tokenizer.get_vocab()
        ids = torch.tensor([[vocabulary[token] for token in tokens]])
        try:
            alone = original_logits(origin, self.dtype, ids)[0]
        except NotLoadableError as error:
            return self._unchecked(name, "the original's", [name], _cause(error))
        read = self._logits(self.job.pool.experts[name].read, self._ids(tokens))
        known = self._known(name, read)
        shared = {
            token: index
            for token, index in vocabulary.items()
            if token in known and index < alone.shape[-1]
        }
        read = read[:, [known[token] for token in shared]]
        scores = {"the original": alone[:, [*shared.values()]], "the merge": read}
        return self._compare(name, tokens, list(shared), scores)

    def _tokens(self, name: str, tokenizer: Any) -> list[str]:
        """Return a public text in the expert's template, then added tokens, whose rows are new."""
        example = Example(prompt=TEXT)
        if tokenizer.chat_template:
            example = Example(messages=({"role": "user", "content": TEXT},))
        try:
            ids = encode(example, tokenizer).prompt
        except DataError:
            ids = tokenizer.encode(TEXT)
        tokens = [*tokenizer.convert_ids_to_tokens(ids), *list(tokenizer.get_added_vocab())[-4:]]
        unknown, ours = self.job.pool.experts[name].unknown_tokens, self.vocabulary
        return [
            token
            for token in tokens
            if ours.get(token, sys.maxsize) < self.job.embedding_rows
            if not any(start <= ours[token] < stop for start, stop in unknown)
        ][-self.job.context_length(TOKENS) :]

    def _logits(self, read: Reader, ids: Tensor) -> Tensor:
        job = self.job
        return streamed_model(job.pool.config, read, job.device)(ids.to(job.device)).logits[0].cpu()

    def _difference(
        self, first: Tensor, second: Tensor, read: list[str], names: list[str], *who: str
    ) -> str | None:
        """Describe the token on which two sets of scores differ most, if they differ."""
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
    """Return an error's text without words that may be local paths, as a report is published."""
    return re.sub(r"\S*[/\\]\S*", "...", one_line(str(error), 200)).rstrip(".:") or repr(error)


def _stored_weight(weights: StoredWeights, expert: str, name: str) -> Tensor:
    centre, delta = weights.centre(name), weights.delta(expert, name)
    return centre if delta is None else with_delta(centre, delta, centre.device)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the libraries, since what they say of the originals is not about the merge."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), no_library_bars():
            yield
    finally:
        logging.set_verbosity(verbosity)


def run_check(job: Job, check: Callable[[SelfCheck], None], failure: str) -> list[Note]:
    """Refuse what `check` finds, unless the user has accepted it, and return its notes."""
    with job.timed("check"), torch.no_grad(), torch.random.fork_rng(devices=[]), _quietly():
        checker = SelfCheck(job)
        try:
            check(checker)
        except CheckpointError:
            raise
        except Exception as error:  # What cannot be run here may be of no use to its user either.
            checker.notes.append(Note(f"{failure}: {_cause(error)}.", "self_check"))
    refuse_losses(checker.notes, job.options.accept_loss, SelfCheckError)
    return checker.notes


def check_experts(job: Job) -> list[Note]:
    """Refuse an expert that the merge reads otherwise than transformers or PEFT does."""
    with stage("inputs", "Checking the experts"):
        return run_check(job, SelfCheck.check_originals, "The experts could not be run and checked")


def check_result(job: Job, tokenizer: Any) -> list[Note]:
    """Refuse the merge in the job's folder if, once reloaded, it is not what was stored."""
    with stage("check", "Checking the result"):
        failure = "The merge could not be reloaded and checked"
        return run_check(job, lambda checker: checker.check_folder(tokenizer), failure)
