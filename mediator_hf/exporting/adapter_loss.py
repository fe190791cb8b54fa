"""Measures what an adapter loses against the routed model, and keeps that small or refuses it."""

import sys
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, streamed_model
from mediator_hf.job.fidelity import divergence
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.experts import blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .adapters import Adapter, AdapterLimits
from .report import AdapterReport

ROWS, TOKENS = 4, 64
FIRST_RANK = 64
# KL a token. The aim is 0.01, and a user's text may lose more than the expert's own.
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
    """What an adapter should reproduce. `start` is the prompt of the text that it is tried on."""

    def __init__(self, model: MediatorForCausalLM, expert: int, start: list[int]) -> None:
        self.model, self.expert, self.start = model, expert, start
        self.indices = {name: str(index) for index, name in enumerate(model.config.tensor_names)}

    @cached_property
    def text(self) -> Tensor:
        """A repository holds no prompts, so the expert writes the text that it is measured on."""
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
        parts = self.model.experts.parts(((self.expert, 1.0),), self.indices.get(name, ""))
        return blended(Adapter(self.model).weight(name).float(), parts)

    def logits(self, read: Reader) -> Tensor:
        config = self.model.config
        found = streamed_model(config.text_config, read, self.text.device)(self.text).logits
        for first, stop in config.unknown_tokens[self.expert]:
            found[..., first:stop] = -torch.inf
        return found.flatten(0, 1)

    @cached_property
    def teacher(self) -> Tensor:
        return self.logits(self.weight)

    def loss(self, read: Reader) -> float:
        """KL a token from the routed expert to other weights, in fp32."""
        return divergence(self.teacher, self.logits(read)) / len(self.teacher)

    def close_adapter(self, limits: AdapterLimits) -> Adapter:
        """Doubles the rank until truncating costs little. No rank makes up for what is omitted."""
        highest = limits.max_rank or sys.maxsize
        rank, tolerated = min(FIRST_RANK, highest), TOLERATED
        adapter = Adapter.of(self.model, self.expert, rank, limits)
        if adapter.truncated and adapter.omitted:
            floor = self.loss(
                lambda name: (adapter if name in adapter.omitted else self).weight(name)
            )
            tolerated += floor if floor > TOLERATED else 0
        while adapter.truncated and rank < highest and self.loss(adapter.weight) > tolerated:
            rank = min(2 * rank, highest)
            adapter = Adapter.of(self.model, self.expert, rank, limits)
        return adapter

    def report(self, adapter: Adapter, size: int) -> AdapterReport:
        report = AdapterReport(size, adapter.truncated, adapter.omitted, rank=adapter.rank)
        if adapter.truncated or adapter.omitted:
            report.kl = self.loss(adapter.weight)
            report.centre_kl = self.loss(Adapter(self.model).weight)
        return report
