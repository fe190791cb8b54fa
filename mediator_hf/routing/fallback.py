"""Choose who answers the prompts that are for no expert, by measuring everyday chats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.model.streaming import streamed_model
from mediator_hf.job.batches import ROW_TOKENS, PackedBatch, clipped
from mediator_hf.job.context import Job
from mediator_hf.prompts import Sample
from mediator_hf.runtime.conversations import ConversationReader, PromptForm, rewrapped

from .forms import PLAIN_CHAT, Forms, start_text, transcript_template

# An expert brings a style, so it must win by more than this many nats a token to answer alone.
CLEAR_LEAD = 0.05
# This joins the names of a blend in `FallbackChoice.losses`.
PLUS = " + "
EVERYDAY_TOKENS = 1000
# Only the first experts may answer for the fallback, since a blend needs all of its own in memory.
MOST_CANDIDATES = 16
# An expert that cannot write an answer at all gets this loss, since JSON has no infinity.
WORST_LOSS = 100.0


def everyday_chats() -> list[list[str]]:
    """Return pairs of a question and its answer. A model wrote them for this package."""
    lines = files(__package__).joinpath("everyday_chats.txt").read_text("utf-8").splitlines()
    return [line.split(" | ") for line in lines]


@dataclass
class FallbackChoice:
    """A choice compares the `experts` on everyday chats, each asked in the form that it would get.

    `fallback` is the expert that the config names. Others may answer in its place only if
    `replaceable`. `losses` holds each mean loss that is known, by the names that answer together.
    Nobody replaces a fallback that `is_tuned`. `new_topics` are the model's that are no expert's.
    """

    config: PreTrainedConfig
    tokenizer: Any
    device: torch.device
    experts: Mapping[str, Checkpoint]
    forms: Forms
    fallback: str
    replaceable: bool
    losses: dict[str, float] = field(default_factory=dict)
    is_tuned: bool = False
    new_topics: Sequence[str] = ()

    @classmethod
    def of(cls, job: Job, forms: Forms, replaceable: bool) -> Self:
        pool = job.pool
        model = pool.config, pool.tokenizer, job.device
        return cls(*model, job.experts, forms, job.fallback, replaceable)

    @property
    def topic_names(self) -> list[str]:
        return [*self.forms, *self.new_topics]

    def blend(self) -> dict[str, float] | None:
        """Return the config's `fallback_blend`: who measures best, or {} if the fallback does."""
        if not self.replaceable:
            return None
        if self.is_tuned:
            return {}
        best = self._best_without_a_style
        alone = min(self._others, key=lambda name: self.loss([name]))
        if self.loss([alone]) < self.loss(best) - CLEAR_LEAD:
            best = [alone]
        return {} if best == [self.fallback] else dict.fromkeys(best, 1.0)

    def answers_well(self, expert: str) -> bool:
        """Return whether everyday prompts would lose nothing by going to this expert."""
        if expert == self.fallback or expert in self.new_topics:
            return expert == self.fallback
        return self.loss([expert]) <= self.loss(self._best_without_a_style) + CLEAR_LEAD

    @property
    def _others(self) -> list[str]:
        return [name for name in self.forms if name != self.fallback][:MOST_CANDIDATES]

    @cached_property
    def _best_without_a_style(self) -> list[str]:
        """The better of the fallback and the even blend, which leaves out chat models."""
        chat_models = {name for name, form in self.forms.items() if form and form["chat"]}
        plain = [name for name in self._others if name not in chat_models]
        if self.replaceable and len(plain) > 1:
            return min(plain, [self.fallback], key=self.loss)
        return [self.fallback]

    def loss(self, names: Sequence[str]) -> float:
        """Return the mean loss of the answers, with their end tokens, under an even blend."""
        if (key := PLUS.join(names)) not in self.losses:
            self.losses[key] = round(self._measured(names), 3)
        return self.losses[key]

    @torch.no_grad()
    def _measured(self, names: Sequence[str]) -> float:
        blended = [self.experts[name] for name in names]

        def read(tensor: str) -> Tensor:
            # They are read one at a time, to save memory.
            total = blended[0].read(tensor).to(torch.float32, copy=True)
            for expert in blended[1:]:
                total += expert.read(tensor)
            return total.div_(len(blended))

        lead = names[0] if len(names) == 1 else self.fallback
        ends = list(dict.fromkeys(token for expert in blended for token in expert.end_tokens))
        samples = self._samples(self.forms[lead], ends[:1])
        # Padding on the right is harmless, since the model is causal.
        rows = [torch.tensor(sample.prompt + sample.response) for sample in samples]
        marks = [torch.tensor([0] * len(s.prompt) + [1] * len(s.response)) for s in samples]
        ids = pad_sequence(rows, batch_first=True).to(self.device)
        scored = pad_sequence(marks, batch_first=True).bool().to(self.device)
        positions = torch.arange(ids.shape[1] - 1, device=self.device).expand(len(ids), -1)
        model = streamed_model(self.config, read, self.device, short_rows=True)
        logits = PackedBatch(ids[:, :-1], positions, scored[:, 1:]).logits(model)
        logits = logits.float()
        for start, stop in blended[0].unknown_tokens:
            logits[:, start:stop] = -torch.inf
        if ends:
            # Any end token ends an answer, and a chat model's usual one need not be its first.
            logits[:, ends[0]] = logits[:, ends].logsumexp(1)
            logits[:, ends[1:]] = -torch.inf
        return float(cross_entropy(logits, ids[scored]).nan_to_num(WORST_LOSS, WORST_LOSS))

    def _samples(self, form: PromptForm | None, end: list[int]) -> list[Sample]:
        """Return the everyday chats as token ids in a form, each followed by the `end` token."""
        reader = ConversationReader(self.tokenizer, [form])
        plain = transcript_template(PLAIN_CHAT, start_text(self.tokenizer))
        template = (form and form["chat_template"]) or reader.default or plain
        width = min(ROW_TOKENS, getattr(self.config, "max_position_embeddings", None) or ROW_TOKENS)
        samples = []
        for question, answer in everyday_chats():
            turns = rewrapped((("user", question),), form) if form else (("user", question),)
            prompt = reader.render(turns, template) or question
            response = reader.encode(answer if prompt[-1].isspace() else f" {answer}")
            samples.append(clipped(Sample(reader.encode(prompt), response + end), width))
        return samples
