"""Branch-Train-MiX (Sukhbaatar et al., 2024) keeps every MLP, and averages the rest."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mediator_hf.prompts import Sample
from mediator_hf.repository.report.report import Report

from .gated import GatedRecipe, gated_model, gates, save_gated
from .modeling_btx import BtxForCausalLM, top_shares
from .static import expert_mean
from .training import response_loss, steps_of, train

BALANCE_WEIGHT = 0.01


def imbalance(logits: Tensor, top_k: int) -> Tensor:
    """Return n · Σ (mean share) · (mean probability), for one gate's logits [tokens, n]."""
    return logits.shape[1] * (top_shares(logits, top_k).mean(0) * logits.softmax(-1).mean(0)).sum()


class Btx(GatedRecipe):
    """A mixture of the experts' MLPs, whose gates are trained on the responses."""

    def run(self, report: Report) -> None:
        job = self.job
        steps_of(job)  # asks for prompts before the experts are loaded
        top_k = job.options.top_k

        def branches(mlp: str, name: str) -> dict[str, Tensor]:
            return {
                f"branches.{index}.{name}": job.read(expert, f"{mlp}.{name}")
                for index, expert in enumerate(job.pool.experts.values())
            }

        shared = partial(expert_mean, job)
        model = gated_model(job, BtxForCausalLM, shared, branches, experts_per_token=top_k)
        imbalances: list[Tensor] = []
        for gate in gates(model):
            gate.register_forward_hook(lambda _, __, out: imbalances.append(imbalance(out, top_k)))

        def losses(batch: list[Sample]) -> Iterator[Tensor]:
            imbalances.clear()
            loss = response_loss(model.backbone, batch, job)
            yield loss + BALANCE_WEIGHT * torch.stack(imbalances).mean()

        train(job, report, gates(model).parameters(), losses, responses=True)
        save_gated(job, model)
