"""WEMoE (Tang et al., 2024) weighs each MLP's task vectors with a gate trained on entropy."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from mediator_hf.prompts import Sample
from mediator_hf.repository.report.report import Report
from mediator_hf.runtime.scoring import IGNORED_LABEL

from .gated import GatedRecipe, gated_model, gates, save_gated
from .modeling_wemoe import WemoeForCausalLM
from .static import task_arithmetic, task_vectors
from .training import entropy, steps_of, train

SCALE = 0.3


class Wemoe(GatedRecipe):
    """Task arithmetic outside the MLPs, and gated task vectors inside them."""

    def run(self, report: Report) -> None:
        job = self.job
        steps_of(job)  # asks for prompts before the experts are loaded
        scale = job.options.scale or SCALE

        def ensembled(mlp: str, name: str) -> dict[str, Tensor]:
            base, vectors = task_vectors(job, f"{mlp}.{name}")
            linear, _, leaf = f"block.{name}".rpartition(".")
            spread = {f"{linear}.vectors.{i}.{leaf}": vector for i, vector in enumerate(vectors)}
            return spread | {f"{linear}.base.{leaf}": base}

        shared = partial(task_arithmetic, job, scale=scale)
        model = gated_model(job, WemoeForCausalLM, shared, ensembled)
        for gate in gates(model):
            gate.get_parameter("2.bias").fill_(scale)

        def losses(batch: list[Sample]) -> Iterator[Tensor]:
            # One prompt at a time: a gate averages over its row, so prompts cannot share one.
            for sample in batch:
                ids = torch.tensor([sample.prompt], device=job.device)
                yield entropy(model(ids, use_cache=False).logits) / len(batch)

        def loss_alone(sample: Sample) -> Tensor:
            # `response_loss` would pack samples into one row. Labels keep a gate on the prompt.
            ids = torch.tensor([[*sample.prompt, *sample.response]], device=job.device)
            labels = ids.clone()
            labels[:, : len(sample.prompt)] = IGNORED_LABEL
            return model(ids, labels=labels, use_cache=False).loss

        def watched(batch: list[Sample]) -> Tensor:
            return torch.stack([loss_alone(sample) for sample in batch]).mean()

        train(job, report, gates(model).parameters(), losses, watched=watched)
        save_gated(job, model)
