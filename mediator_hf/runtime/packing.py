"""Rows that hold several sequences, which their position_ids mark by starting again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .errors import RouteError


class Packing(NamedTuple):
    """The sequences' `lengths` and `rows`, and the tokens that are `real`. Padding counts towards
    a neighbour's length."""

    lengths: list[int]
    rows: Tensor
    real: Tensor

    def unpacked(self, values: Tensor) -> Tensor:
        """One sequence a row, padded on the right."""
        pieces = values.flatten(0, 1).split(self.lengths)
        return pad_sequence(list(pieces), batch_first=True)

    def without_mask(self, position_ids: Tensor) -> Tensor:
        """Positions under which no sequence sees padding: each pad takes the next token's."""
        width = self.real.shape[1]
        columns = torch.arange(width).masked_fill(~self.real, width - 1)
        following = columns.flip(1).cummin(1).values.flip(1).to(position_ids.device)
        return position_ids.expand_as(following).gather(1, following)


def sequence_starts(positions: Tensor) -> Tensor | None:
    """Where a row's positions start again. None if they do anything else but count up."""
    restarts = positions.diff() != 1
    firsts = positions[1:][restarts]
    return restarts if ((firsts == 0) | (firsts == positions[:1])).all() else None


def find_packing(inputs: Any, attention_mask: Any, position_ids: Any) -> Packing | None:
    if not all(isinstance(own, Tensor) for own in (inputs, position_ids)) or inputs.ndim < 2:
        return None
    shape = inputs.shape[:2]
    if position_ids.shape not in (shape, (1, shape[1])) or shape[1] < 2:
        return None
    positions, real = position_ids.cpu().expand(shape), torch.ones(shape, dtype=torch.bool)
    if getattr(attention_mask, "shape", None) == shape:
        real = attention_mask.bool().cpu()
    starts, holes = torch.zeros_like(real), False
    for row, own in enumerate(real):
        columns = own.nonzero()[:, 0]
        if (restarts := sequence_starts(positions[row, columns])) is None:
            return None
        starts[row, columns[1:]] = restarts
        holes |= bool(((columns.diff() > 1) & ~restarts).any())
    if not starts.any():
        return None
    if holes:
        raise RouteError("In packed rows, attention_mask cannot hide a token inside a sequence.")
    starts[:, 0] = True
    places = starts.flatten().nonzero()[:, 0]
    lengths = places.diff(append=places.new_tensor([starts.numel()]))
    return Packing(lengths.tolist(), places // shape[1], real)
