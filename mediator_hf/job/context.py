"""Everything that a recipe needs."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint, Pool, meta_model
from mediator_hf.checkpoints.model.layout import ParameterLayout
from mediator_hf.checkpoints.model.support import irregular_tensors
from mediator_hf.devices import cache_bytes, has_native_bfloat16
from mediator_hf.options import BASE_NAME, MergeOptions
from mediator_hf.privacy import Published, Redacted, redact, with_stand_ins
from mediator_hf.prompts import Example, Sample, encode_all
from mediator_hf.prompts.encoding import check_description
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.writer import RepositoryWriter
from mediator_hf.runtime.conversations import PLACEHOLDER, PROBE

from .distributed import Distributed
from .pieces import Pieces


def members_of(options: MergeOptions, pool: Pool) -> dict[str, Checkpoint]:
    """Everyone whom a route can name: the experts, then the base if it is the fallback."""
    return pool.experts | ({} if options.fallback in pool.experts else {BASE_NAME: pool.base})


def stands_in_chat(options: MergeOptions, name: str) -> bool:
    """Whether everyday prompts stand in for the expert's, in its chat template if it has one."""
    is_chat = not options.template if options.chat is None else options.chat
    return is_chat and name not in options.prompts


def _between_turns(tokenizer: Any, template: str | None) -> list[str]:
    """Return what a template writes itself, such as a date, as prompts may come already in it."""
    pieces: list[str] = []
    for roles in (("user",), ("system", "user"), ("user", "assistant", "user")):
        turns = [{"role": role, "content": PROBE} for role in roles]
        with suppress(Exception):  # A template is a program, and may fail in any way.
            pieces += tokenizer.apply_chat_template(
                turns, chat_template=template, tokenize=False, add_generation_prompt=True
            ).split(PROBE)
    return pieces


@dataclass(frozen=True)
class Job:
    """A recipe writes deltas for `members` into `folder`.

    `scratch` is on the same disk, and is deleted afterwards. `stand_ins` are public prompts for the
    experts that have only a description. `stored_wrappers` are those of a model being edited.

    The `loaded` prompts, which may have an entry for the base, are redacted here. Whatever is
    stored must be made from `examples` or `samples`. Their private counterparts hold the same
    prompts as they were typed, and are only for measuring.
    """

    options: MergeOptions
    pool: Pool
    members: Mapping[str, Checkpoint]
    loaded: dict[str, list[Example]]
    folder: Path
    scratch: Path
    device: torch.device
    distributed: Distributed
    stand_ins: Mapping[str, list[str]] = field(default_factory=dict)
    stored_wrappers: Sequence[str] = ()
    seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Text that the model cannot read is refused now, and not in the middle of the work."""
        tokenizer = self.pool.tokenizer
        for name in self.loaded.keys() - self.private_samples.keys():
            encode_all(name, self.loaded[name], tokenizer, None, rows=self.embedding_rows)
        for name, line in self.options.describe.items():
            template = self.pool.experts[name].chat_template
            template = template if stands_in_chat(self.options, name) else None
            check_description(name, line, tokenizer, template, self.embedding_rows)

    @property
    def embedding_rows(self) -> int:
        return self.pool.config.get_text_config().vocab_size

    @cached_property
    def layout(self) -> ParameterLayout:
        return ParameterLayout.of(meta_model(self.pool.config))

    @property
    def pieces(self) -> Pieces:
        return Pieces(self.scratch, self.folder)

    @property
    def cache_bytes(self) -> int:
        """What this process may fill with weights right now."""
        return cache_bytes(self.device) // self.distributed.size

    @property
    def quick_dtype(self) -> torch.dtype:
        """For passes that need only statistics or text.

        Recurrences, and experts that are written by hand, do not all survive autocast.
        """
        quick = has_native_bfloat16(self.device) and not irregular_tensors(self.pool.config)
        return torch.bfloat16 if quick else torch.float32

    @property
    def fallback(self) -> str:
        return self.options.fallback or BASE_NAME

    def _published(self, name: str) -> Published:
        """Return the text that the repository will show in any case, beside a name's prompts."""
        options, tokenizer = self.options, self.pool.tokenizer
        layouts = [options, *options.prompts.values()]
        wrappers = [*self.stored_wrappers, *filter(None, (layout.template for layout in layouts))]
        member = self.pool.experts.get(name, self.pool.base)
        templates = {member.chat_template, default_template(tokenizer)} - {None}
        halves = [half for wrapper in wrappers for half in wrapper.split(PLACEHOLDER)]
        texts = [*templates, options.describe.get(name), name, name.capitalize(), *halves]
        # An added word is no marker, since it would show which prompts have it.
        tokens = [token for token in tokenizer.get_added_vocab() if not token.strip().isalnum()]
        framing = [text for template in templates for text in _between_turns(tokenizer, template)]
        return Published([*filter(None, texts)], [*halves, *tokens, *framing])

    @cached_property
    def _redacted(self) -> dict[str, Redacted]:
        return {
            name: redact(examples, self._published(name), self.options.seed)
            for name, examples in self.loaded.items()
        }

    @property
    def examples(self) -> dict[str, list[Example]]:
        """The prompts in a seeded random order, with a mark in place of each private word."""
        return {name: redacted.examples for name, redacted in self._redacted.items()}

    @property
    def private_examples(self) -> dict[str, list[Example]]:
        return {name: redacted.typed for name, redacted in self._redacted.items()}

    @cached_property
    def samples(self) -> dict[str, list[Sample]]:
        """The experts' `examples` as token ids, with a random word for each private one."""
        seed = self.options.seed
        return self._encoded(
            {name: with_stand_ins(examples, seed) for name, examples in self.examples.items()}
        )

    @cached_property
    def private_samples(self) -> dict[str, list[Sample]]:
        return self._encoded(self.private_examples)

    def _encoded(self, examples: Mapping[str, list[Example]]) -> dict[str, list[Sample]]:
        return {
            name: encode_all(
                name,
                examples[name],
                self.pool.tokenizer,
                expert.chat_template,
                next(iter(expert.end_tokens), None),
                self.embedding_rows,
            )
            for name in examples
            if (expert := self.pool.experts.get(name)) is not None
        }

    def with_stand_ins(self, stand_ins: Mapping[str, list[str]]) -> Self:
        """A copy that keeps what has been worked out, such as the token ids."""
        changed = copy.copy(self)
        object.__setattr__(changed, "stand_ins", stand_ins)
        return changed

    def repository_writer(self) -> RepositoryWriter:
        places = self.folder, self.pool, self.members, self.layout
        return RepositoryWriter(*places, self.device, self.distributed, self.pieces.once)

    def context_length(self, wanted: int) -> int:
        """`wanted`, or the model's own limit if that is less."""
        return min(wanted, getattr(self.pool.config, "max_position_embeddings", None) or wanted)

    def read(self, checkpoint: Checkpoint, name: str) -> Tensor:
        """A tensor ready for arithmetic: in fp32, on the device. Do not change it in place."""
        return checkpoint.read(name).to(self.device, torch.float32)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start
