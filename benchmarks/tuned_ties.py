"""Tune TIES on the validation rows that `mediator tune` gets, to compare the two."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from shutil import rmtree
from statistics import fmean
from typing import Any

import torch
from kept_results import kept
from safetensors import safe_open
from shared_starts import response_fits
from transformers import AutoModelForCausalLM

from mediator_hf import merge
from mediator_hf.job.batches import ROW_TOKENS, first_tokens
from mediator_hf.prompts import Sample
from mediator_hf.scoring.tasks import digest

Tasks = Sequence[Sequence[Sample]]
# This is a density and a scale.
Setting = tuple[float, float]

SCALES = (0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5, 3.0)
# Settings are tried on about this many tokens, and the best few on all the rows.
COARSE_TOKENS, FINALISTS = 1600, 3


def mean_loss(model: Any, tasks: Tasks) -> float:
    """Return the mean over tasks of the loss of a response's token."""
    fits = iter(response_fits(model, [sample for task in tasks for sample in task]))
    return fmean(
        sum(next(fits).nats for _ in task) / sum(len(sample.response) for sample in task)
        for task in tasks
    )


def wrong_share(model: Any, tasks: Tasks) -> float:
    """Return the mean over tasks of the share of responses that the model does not write."""
    return fmean(fmean(not fit.is_exact for fit in response_fits(model, task)) for task in tasks)


class TiesSearch:
    """The TIES merges of a `pool`, which has the options of `merge`.

    Settings are compared in `dtype`, and their costs are kept in `work`.
    """

    def __init__(self, work: Path, pool: dict[str, Any], device: Any, dtype: torch.dtype) -> None:
        self.work, self.pool, self.device, self.dtype = work, pool, device, dtype

    @cached_property
    def _models(self) -> tuple[Any, Any]:
        """The base, and the model that takes each setting in turn."""
        load = partial(AutoModelForCausalLM.from_pretrained, self.pool["base"])
        return load(), load(dtype=self.dtype).to(self.device)

    @torch.no_grad()
    def model(self, density: float, scale: float, dtype: torch.dtype) -> Any:
        """Return the merge with a setting. It holds until the next call."""
        if not (out := self.work / f"ties-{density}").exists():
            merge(**self.pool, recipe="ties", density=density, out=out)
        base, model = self._models
        for file in out.glob("*.safetensors"):
            with safe_open(file, "pt") as merged:
                for name in merged.offset_keys():
                    start, end = base.get_parameter(name).float(), merged.get_tensor(name).float()
                    model.get_parameter(name).data = start.lerp(end, scale).to(self.device, dtype)
        return model

    def _cost(self, measure: Callable[..., float], tasks: Tasks, setting: Setting) -> float:
        rows = [[sample.prompt for sample in task] for task in tasks]
        file = self.work / "ties-costs" / f"{digest(measure.__name__, rows, setting)}.json"
        return kept(file, lambda: measure(self.model(*setting, self.dtype), tasks))

    def best(
        self, tasks: Tasks, densities: Sequence[float], judge: Callable[..., float] = mean_loss
    ) -> Setting:
        """Return the setting that `judge` finds cheapest, of the finalists with the lowest loss.

        At each density, the scale moves from the last one's best while the loss falls. The lowest
        density is halved for as long as it is the best.
        """
        few = [first_tokens(task, COARSE_TOKENS // len(tasks), ROW_TOKENS) for task in tasks]
        losses: dict[Setting, float] = {}

        def loss(density: float, place: int) -> float:
            if not 0 <= place < len(SCALES):
                return torch.inf
            setting = density, SCALES[place]
            return losses.setdefault(setting, self._cost(mean_loss, few, setting))

        def best_place(density: float, start: int) -> int:
            place = start
            for step in (1, -1):
                while loss(density, place + step) < loss(density, place):
                    place += step
                if place != start:
                    break
            return place

        place, lowest = SCALES.index(1.0), min(densities)
        for density in densities:
            place = best_place(density, place)
        while (leader := min(losses, key=losses.__getitem__))[0] == lowest:
            lowest /= 2
            best_place(lowest, SCALES.index(leader[1]))
        finalists = sorted(losses, key=losses.__getitem__)[:FINALISTS]
        return min(finalists, key=partial(self._cost, judge, tasks))

    def delete_merges(self) -> None:
        for folder in self.work.glob("ties-[0-9]*"):
            rmtree(folder)
