"""Improve a mix's coefficients by a few gradient steps."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from mediator_hf.progress import track

from .measuring import GRADIENT_ROW_TOKENS, Measurer, Mix
from .options import TuneOptions
from .task import STEP_TOKENS, Row

# Adam's first step moves a coefficient, and a group's offset, by about this much. An expert starts
# near what is best for its own topic, and a topic that has no expert starts far from it.
FINE_RATES, COARSE_RATES = (0.12, 0.06), (0.22, 0.18)
# With so few steps, a long memory would carry a coefficient past its best value.
BETAS = (0.5, 0.95)
# The experts that have gained least leave after this share of the steps.
TRIAL_SHARE = 0.4
# An expert with no larger coefficient than this is not worth the time that it adds to a token.
NEGLIGIBLE = 0.03


def step_batches(rows: Sequence[Row], steps: int, seed: int) -> list[list[Row]]:
    """Return a batch for each step. Its rows are alike in length, so little of it is padding."""
    batches: list[list[Row]] = [[]]
    for row in sorted(rows, key=lambda row: row.tokens):
        width = min(row.tokens, GRADIENT_ROW_TOKENS)
        if batches[-1] and (len(batches[-1]) + 0.5) * width > STEP_TOKENS:
            batches.append([])
        batches[-1].append(row)
    random.Random(seed).shuffle(batches)
    return list(islice(cycle(batches), steps))


def as_mix(lead: str, experts: Sequence[str], table: Tensor) -> Mix:
    """Return the mix with the coefficients [layers + 1, experts], rounded to two decimals."""
    columns = ([round(value, 2) + 0.0 for value in column] for column in table.T.tolist())
    coefficients = {
        name: column if len(set(column)) > 1 else column[0]
        for name, column in zip(experts, columns, strict=True)
        if max(map(abs, column)) > NEGLIGIBLE
    }
    return {"lead": lead, "coefficients": coefficients}


def learnt_mix(
    measurer: Measurer,
    start: Mix,
    experts: Sequence[str],
    rows: Sequence[Row],
    options: TuneOptions,
    rates: tuple[float, float],
) -> Mix:
    """Return `start` after the steps, with up to `max_experts` of the `experts` in it.

    Each has one coefficient, to which each group of layers adds an offset.
    """
    layers = getattr(measurer.config, "num_hidden_layers", 0)
    groups = max(1, min(options.layer_groups, layers))
    # This marks each layer's group. The tensors outside the layers are in none.
    members = torch.zeros(layers + 1, groups)
    if groups > 1:
        members[range(layers), [layer * groups // layers for layer in range(layers)]] = 1
    shared = torch.tensor([start["coefficients"].get(name, 0.0) for name in experts])
    shared, offsets = shared.requires_grad_(), torch.zeros(groups, len(experts), requires_grad=True)
    optimizer = torch.optim.Adam([shared], rates[0], BETAS)
    optimizer.add_param_group({"params": [offsets], "lr": rates[1]})
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, options.steps)
    kept = torch.ones(len(experts))
    for step, batch in enumerate(track(step_batches(rows, options.steps, options.seed))):
        with torch.enable_grad():
            table = (shared + members @ offsets) * kept
            table.backward(measurer.gradient(as_mix(start["lead"], experts, table), batch, experts))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == int(TRIAL_SHARE * options.steps):
            kept[shared.abs().argsort(descending=True, stable=True)[options.max_experts :]] = 0
    return as_mix(start["lead"], experts, (shared + members @ offsets) * kept)
