"""Tune TIES on the validation rows that `mediator tune` gets, to compare the two."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from shutil import rmtree
from statistics import fmean
from typing import Any

import torch
from kept_results import kept
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from mediator_hf import merge
from mediator_hf.job.batches import ROW_TOKENS, PackedBatch, first_tokens
from mediator_hf.prompts import Sample
from mediator_hf.runtime.routers import batches_by_length, padded

SCALES = (0.3, 0.5, 0.7, 1.0, 1.3, 1.6, 2.0)
# Every setting is tried on about this many tokens, and the best few on all the rows.
COARSE_TOKENS, FINALISTS = 1600, 2
PADDING_TOKENS = 48


@torch.no_grad()
def mean_loss(model: Any, tasks: Sequence[Sequence[Sample]]) -> float:
    """Return the mean over tasks of the loss of a response's token."""

    def loss(samples: Sequence[Sample]) -> float:
        total = 0.0
        rows = [sample.prompt + sample.response for sample in samples]
        for batch in batches_by_length(rows, PADDING_TOKENS):
            ids, is_real = (each.to(model.device) for each in padded([rows[n] for n in batch]))
            positions = torch.arange(ids.shape[1], device=model.device).expand(len(ids), -1)
            starts = ids.new_tensor([[len(samples[n].prompt)] for n in batch])
            scored = is_real & (positions >= starts)
            logits = PackedBatch(ids[:, :-1], positions[:, :-1], scored[:, 1:]).logits(model)
            total += float(cross_entropy(logits.float(), ids[scored], reduction="sum"))
        return total / sum(len(sample.response) for sample in samples)

    return fmean(map(loss, tasks))


def scaled_losses(
    base: str, changed: Callable[[], Path], tasks: Sequence[Sequence[Sample]], device: Any
) -> Callable[[float], float]:
    """Return the loss of base + scale * (changed - base). The models load at the first call."""
    loaded: list[Any] = []

    def loss(scale: float) -> float:
        if not loaded:
            load = AutoModelForCausalLM.from_pretrained
            loaded.extend([load(base), load(changed()), load(base, dtype=torch.float32).to(device)])
        for start, end, weight in zip(*(model.parameters() for model in loaded), strict=True):
            weight.data.copy_(start.data.float().lerp(end.data.float(), scale))
        return mean_loss(loaded[-1], tasks)

    return loss


def tuned_ties(
    work: Path,
    pool: dict[str, Any],
    tasks: Sequence[Sequence[Sample]],
    densities: Sequence[float],
    device: Any,
) -> dict[str, float]:
    """Return the density and scale with the lowest loss. `pool` has the options of `merge`."""

    def merged(density: float) -> Path:
        if not (out := work / f"ties-{density}").exists():
            merge(**pool, recipe="ties", density=density, out=out)
        return out

    def coarse_losses(density: float) -> list[tuple[float, float, float]]:
        few = [first_tokens(task, COARSE_TOKENS // len(tasks), ROW_TOKENS) for task in tasks]
        loss, found = scaled_losses(pool["base"], partial(merged, density), few, device), []
        for scale in SCALES:
            value = kept(work / "ties-losses" / f"{density}-{scale}.json", partial(loss, scale))
            found.append((value, density, scale))
            if len(found) > 1 and value > found[-2][0]:
                break
        return found

    def full_loss(setting: tuple[float, float, float]) -> float:
        _, density, scale = setting
        loss = scaled_losses(pool["base"], partial(merged, density), tasks, device)
        return kept(work / "ties-losses" / f"{density}-{scale}-all.json", partial(loss, scale))

    settings = sorted(found for density in densities for found in coarse_losses(density))
    _, density, scale = min(settings[:FINALISTS], key=full_loss)
    for each in densities:
        rmtree(work / f"ties-{each}", ignore_errors=True)
    return {"density": density, "scale": scale}
