"""Reloads a finished merge, and compares each expert with the original as its user would run it.

Compression lies between our reading of the expert and the weights that were stored, and fidelity
measures that. On either side of it nothing may differ: the original must equal our reading, and
the reloaded model must equal its stored weights.
"""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer
from transformers.utils import logging

from mediator_hf.checkpoints.originals import NotLoadableError, original_logits
from mediator_hf.checkpoints.streaming import Reader, streamed_model
from mediator_hf.job.context import Job
from mediator_hf.notes import Note, one_line
from mediator_hf.prompts import Example, encode
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.repository.report import Report
from mediator_hf.runtime.errors import DataError
from mediator_hf.runtime.experts import blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .text_check import different_reading

TEXT = (
    "Anna has 12 apples and gives 5 to Tom. How many are left? Explain it, then write it in Python."
)
TOKENS = 64
# Larger models run in their own 16 bits, from mapped files, and so need a wider tolerance.
LARGEST_IN_FLOAT32 = 400_000_000
# KL a token.
TOLERANCE_FLOAT32, TOLERANCE_16_BITS = 1e-4, 0.03
# The warnings that already say that an expert reads text otherwise.
TOKENIZER_KINDS = ("tokenizer", "added_words")


class SelfCheck:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.report, self.config = job, report, MergedRepository(job.folder).config()
        self.trust = {"trust_remote_code": job.options.trust_remote_code}
        self.tokenizer = AutoTokenizer.from_pretrained(job.folder, config=self.config, **self.trust)
        small = job.pool.model_bytes <= LARGEST_IN_FLOAT32 * job.pool.dtype.itemsize
        self.dtype = torch.float32 if small else job.pool.dtype
        self.tolerance = TOLERANCE_FLOAT32 if self.dtype == torch.float32 else TOLERANCE_16_BITS

    def run(self) -> None:
        job, model = self.job, None
        needed = 2.5 * job.pool.model_bytes * self.dtype.itemsize / job.pool.dtype.itemsize
        if needed < _free_memory():
            model = MediatorForCausalLM.from_pretrained(job.folder, dtype=self.dtype, **self.trust)
        else:
            self._unchecked("the experts", [], f"that takes {needed / 1e9:.0f} GB of free memory")
        for name in tqdm(job.pool.experts, "Checking the result"):
            if (origin := job.pool.experts[name].origin) is not None:
                own = origin.load_tokenizer()
                self._check_text(name, own)
                if model is not None:
                    self._check_scores(name, own, model)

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

    def _check_scores(self, name: str, own: Any, model: MediatorForCausalLM) -> None:
        expert, ours = self.job.pool.experts[name], self.tokenizer.get_vocab()
        tokens = self._tokens(name, own)
        ids = torch.tensor([[ours[token] for token in tokens]])
        hidden = {token for span in expert.unknown_tokens for token in range(*span)}

        def compare(first: Tensor, second: Tensor, names: list[str], *who: str) -> None:
            if example := self._difference(first, second, tokens, names, *who):
                self._warn(
                    name, f"{name} differs in a way that compression does not explain. {example}"
                )

        routed = model(ids, route=name).logits[0]
        known = {t: n for t, n in ours.items() if n < routed.shape[-1] and n not in hidden}
        stored = self._logits(partial(_stored_weight, model, name), ids)
        columns = list(known.values())
        compare(
            stored[:, columns],
            routed[:, columns],
            list(known),
            "its stored weights",
            "the reloaded model",
        )
        read = self._logits(expert.read, ids)
        if self.job.options.recipe == "lossless" and self.job.pool.dtype == torch.float32:
            compare(
                read[:, columns],
                stored[:, columns],
                list(known),
                "its own weights",
                "the stored ones",
            )
        try:
            assert expert.origin is not None
            own_ids = torch.tensor([own.convert_tokens_to_ids(tokens)])
            alone = original_logits(expert.origin, self.dtype, own_ids)[0]
        except NotLoadableError as error:
            return self._unchecked(name, [name], _cause(error))
        shared = {t: n for t, n in own.get_vocab().items() if t in known and n < alone.shape[-1]}
        read = read[:, [known[token] for token in shared]]
        return compare(
            alone[:, list(shared.values())], read, list(shared), "the original", "the merge"
        )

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
        unknown, ours = self.job.pool.experts[name].unknown_tokens, self.tokenizer.get_vocab()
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
        divergences = (first.exp() * (first - second)).sum(-1).nan_to_num(torch.inf)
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


def _free_memory() -> float:
    """psutil knows nothing of a container's limit."""
    free: float = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _stored_weight(model: MediatorForCausalLM, expert: str, name: str) -> Tensor:
    config, (owner, _, own) = model.config, name.rpartition(".")
    centre = getattr(model.backbone.get_submodule(owner), own)
    if name not in config.tensor_names:
        return centre
    mix = ((config.expert_names.index(expert), 1.0),)
    return blended(centre.float(), model.experts.parts(mix, str(config.tensor_names.index(name))))


@contextmanager
def _quietly() -> Iterator[None]:
    """What the libraries say of the originals is not about the merge."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def self_check(job: Job, report: Report) -> None:
    """Add a warning to the report for each expert that the merge in the job's folder gets wrong."""
    with job.timed("check"), torch.no_grad(), torch.random.fork_rng(devices=[]), _quietly():
        try:
            SelfCheck(job, report).run()
        except Exception as error:
            # Hours of work must not go with it, but it may mean that the merge is unusable.
            text = f"The merge could not be reloaded and checked: {_cause(error)}."
            report.warnings.append(Note(text, "self_check"))
