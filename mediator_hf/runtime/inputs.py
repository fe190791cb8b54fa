"""Find the sequences in the token inputs of a call, whether its rows are padded or packed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .errors import RouteError


def check_inputs(inputs: Any) -> None:
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise RouteError("input_ids must be a tensor with the shape [batch, tokens].")
    if inputs.numel() == 0:
        raise RouteError("The prompt is empty. Give at least one token, such as the start token.")


def are_token_ids(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 2 and not inputs.is_floating_point()


def token_mask(input_ids: Tensor, attention_mask: Any) -> Tensor:
    """Return which tokens are not padding, shaped [batch, tokens]."""
    if not are_token_ids(input_ids):
        raise RouteError("input_ids must be a tensor of token ids with the shape [batch, tokens].")
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise RouteError("Routing needs a 2-D attention_mask. Pass one, or pass route=.")
    # A static cache's mask runs on past the prompt.
    mask = attention_mask[:, : input_ids.shape[1]]
    if mask.shape != input_ids.shape:
        raise RouteError(
            f"attention_mask has the shape {list(attention_mask.shape)}, but input_ids has "
            f"{list(input_ids.shape)}."
        )
    return mask.bool().to(input_ids.device)


def unpadded(input_ids: Tensor, attention_mask: Any) -> list[list[int]]:
    mask = token_mask(input_ids, attention_mask)
    return [ids[kept].tolist() for ids, kept in zip(input_ids, mask, strict=True)]


class Packing(NamedTuple):
    """Rows that hold several sequences, which their position_ids mark by starting again.

    Each sequence has an entry in `lengths`, which counts its padding too, and one in `rows`.
    `mask` [batch, tokens] says which tokens are not padding.
    """

    lengths: list[int]
    rows: list[int]
    mask: Tensor

    def unpacked(self, values: Tensor) -> Tensor:
        """Return `values` [batch, tokens] with one sequence in each row, padded on the right."""
        return pad_sequence(list(values.flatten(0, 1).split(self.lengths)), batch_first=True)

    def positions_without_mask(self, position_ids: Tensor) -> Tensor:
        """Give each pad the next token's position, so that no sequence attends to padding."""
        width = self.mask.shape[1]
        columns = torch.arange(width).masked_fill(~self.mask, width - 1)
        following = columns.flip(1).cummin(1).values.flip(1).to(position_ids.device)
        return position_ids.expand_as(following).gather(1, following)


def find_packing(inputs: Any, attention_mask: Any, position_ids: Any) -> Packing | None:
    """Return None unless some positions start again, and all the others count up by one."""
    if not isinstance(inputs, Tensor) or not isinstance(position_ids, Tensor) or inputs.ndim < 2:
        return None
    shape = inputs.shape[:2]
    if position_ids.shape not in (shape, (1, shape[1])) or shape[1] < 2:
        return None
    mask = torch.ones(shape, dtype=torch.bool)
    if getattr(attention_mask, "shape", None) == shape:
        mask = attention_mask.bool().cpu()
    starts, has_holes = torch.zeros_like(mask), False
    for row, positions in enumerate(position_ids.cpu().expand(shape)):
        columns = mask[row].nonzero()[:, 0]
        positions = positions[columns]
        restarts = positions.diff() != 1
        firsts = positions[1:][restarts]
        if not ((firsts == 0) | (firsts == positions[:1])).all():
            return None
        starts[row, columns[1:]] = restarts
        has_holes |= bool(((columns.diff() > 1) & ~restarts).any())
    if not starts.any():
        return None
    if has_holes:
        raise RouteError("In packed rows, attention_mask cannot hide a token inside a sequence.")
    starts[:, 0] = True
    places = starts.flatten().nonzero()[:, 0]
    lengths = places.diff(append=places.new_tensor([starts.numel()]))
    return Packing(lengths.tolist(), (places // shape[1]).tolist(), mask)
