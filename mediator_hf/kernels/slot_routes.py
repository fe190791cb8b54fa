"""Say in tensors which deltas of a bank each token gets, so that no launch depends on that."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class SlotRoutes(NamedTuple):
    """A route is a sum of terms, each a coefficient times the delta in one slot of a bank.

    The tensors are contiguous and on the bank's device. They are read afresh at every call.

    Attributes:
        index: The tokens are cut into equal segments, such as single tokens, and this has the
            route of each: integers [segments]. A segment with -1 is left as it is.
        slots: Each term's slot, as int64 [routes, terms].
        coefficients: Each term's coefficient, as float32 [routes, terms]. A route with fewer terms
            has coefficients of 0 for the rest, with any slot that the bank has.
    """

    index: Tensor  # type: ignore[assignment]
    slots: Tensor
    coefficients: Tensor

    def segment_length(self, tokens: int, device: torch.device) -> int:
        """Return the tokens in a segment. Raise ValueError if a kernel could not read these."""
        index, slots, coefficients = self
        if (
            index.ndim != 1
            or slots.ndim != 2
            or slots.shape != coefficients.shape
            or index.dtype not in (torch.int32, torch.int64)
            or (slots.dtype, coefficients.dtype) != (torch.int64, torch.float32)
            or not all(tensor.device == device and tensor.is_contiguous() for tensor in self)
        ):
            raise ValueError(
                f"Routes are contiguous tensors on {device}: an index [segments], and int64 slots "
                "and float32 coefficients [routes, terms]."
            )
        if not len(index) or tokens % len(index):
            raise ValueError(f"{tokens} tokens cannot be cut into {len(index)} equal segments.")
        return tokens // len(index)


class FixedRoutes:
    """Routes whose `tensors` no longer change on a CPU, so that many banks can read them once."""

    def __init__(self, tensors: SlotRoutes) -> None:
        self.tensors = tensors

    @cached_property
    def by_slot(self) -> tuple[tuple[int, ...], Tensor]:
        """The slots that are in use, in order, and their coefficients as [segments, slots].

        There is one segment if all have the same route. A GPU would have to wait for this.
        """
        index, slots, coefficients = self.tensors
        taken = [*{*index.tolist()}]
        if len(taken) == 1:
            index = index[:1]
        # The index -1 picks the spare last row.
        by_route = coefficients.new_zeros(len(slots) + 1, int(slots.max()) + 1)
        by_route.scatter_add_(1, slots, coefficients)
        used = by_route[taken].any(0).nonzero()[:, 0]
        return tuple(used.tolist()), by_route[:, used][index]
