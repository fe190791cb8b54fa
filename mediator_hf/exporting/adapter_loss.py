"""Measure what an adapter loses against its routed expert, and keep that small or refuse it."""

import sys
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.job.fidelity import divergence
from mediator_hf.runtime.deltas import blended
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .adapters import Adapter, AdapterLimits
from .report import AdapterReport

# An adapter is measured on so many rows of so many tokens.
ROWS, TOKENS = 4, 64
FIRST_RANK = 64
# This is a KL a token. The aim is 0.01, but a user's text may lose more than the expert's does.
TOLERATED = 0.004
# The value of `accept_loss` that allows more.
CAUSE = "deltas"


def refuse_lossy(reports: Mapping[str, AdapterReport], format: str, remedy: str) -> None:
    """Raise one error that names every expert whose adapter measurably differs from it."""
    lossy = [
        f"{name} ({report.kl:.2g}, with {len(report.omitted)} tensors omitted and "
        f"{len(report.truncated)} truncated)"
        for name, report in reports.items()
        if report.kl is not None and not report.kl <= TOLERATED
    ]
    if lossy:
        raise OptionError(
            f"Adapters cannot hold all the deltas of this merge. These experts would answer "
            f"differently, by this KL a token: {', '.join(lossy)}. {remedy}. To accept the loss, "
            f"run `mediator export` with --format {format} --accept-loss {CAUSE}"
        )


class RoutedExpert:
    """One expert of the merged model, as the reference that its adapter should reproduce.

    `expert` is its index, and `start` the tokens from which it writes the text to measure on.
    """

    def __init__(self, model: MediatorForCausalLM, expert: int, start: list[int]) -> None:
        self.model, self.expert, self.start = model, expert, start
        self.indices = {name: str(index) for index, name in enumerate(model.config.tensor_names)}

    @cached_property
    def text(self) -> Tensor:
        """The tokens [rows, length] that the expert samples, since a merge holds no prompts."""
        config, prompts = self.model.config, torch.tensor([self.start] * ROWS)
        room = getattr(config, "max_position_embeddings", None) or TOKENS + len(self.start)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                route=config.expert_names[self.expert],
                max_new_tokens=min(TOKENS, room - len(self.start)),
                do_sample=True,
                eos_token_id=None,
            )

    def weight(self, name: str) -> Tensor:
        """Return the centre's tensor `name` with the expert's delta added, in fp32."""
        delta = self.model.experts.delta(self.expert, self.indices.get(name, ""))
        parts = [] if delta is None else [(delta, 1.0)]
        return blended(Adapter(self.model).weight(name).float(), parts)

    def logits(self, read: Reader) -> Tensor:
        """Return the logits [tokens, vocabulary] of the text, under the weights from `read`."""
        config = self.model.config
        found = streamed_model(config.text_config, read, self.text.device)(self.text).logits
        for first, stop in config.experts[self.expert].unknown_tokens:
            found[..., first:stop] = -torch.inf
        return found.flatten(0, 1)

    @cached_property
    def teacher(self) -> Tensor:
        """The expert's logits on its text, shaped [tokens, vocabulary]."""
        return self.logits(self.weight)

    def loss(self, read: Reader) -> float:
        """Return the KL a token from the routed expert to the weights from `read`, in fp32."""
        return divergence(self.teacher, self.logits(read)) / len(self.teacher)

    def adapter(self, rank: int | None, limits: AdapterLimits) -> Adapter:
        """Return the expert's adapter at `rank`, or without one at a rank that loses little."""
        if rank is None:
            return self._faithful_adapter(limits)
        return Adapter.of(self.model, self.expert, rank, limits)

    def _faithful_adapter(self, limits: AdapterLimits) -> Adapter:
        """Return an adapter whose rank was doubled until truncating cost little.

        No rank makes up for the tensors that are omitted, so their loss is allowed on top.
        """
        highest = limits.max_rank or sys.maxsize
        rank, tolerated = min(FIRST_RANK, highest), TOLERATED
        adapter = Adapter.of(self.model, self.expert, rank, limits)
        if adapter.truncated and adapter.omitted:
            floor = self.loss(
                lambda name: (adapter if name in adapter.omitted else self).weight(name)
            )
            if floor > TOLERATED:
                tolerated += floor
        while adapter.truncated and rank < highest and self.loss(adapter.weight) > tolerated:
            rank = min(2 * rank, highest)
            adapter = Adapter.of(self.model, self.expert, rank, limits)
        return adapter

    def report(self, adapter: Adapter, size: int) -> AdapterReport:
        """Describe an adapter of `size` bytes, and measure its loss unless it is exact."""
        report = AdapterReport(size, adapter.truncated, adapter.omitted, rank=adapter.rank)
        if adapter.truncated or adapter.omitted:
            report.kl = self.loss(adapter.weight)
            report.centre_kl = self.loss(Adapter(self.model).weight)
        return report
