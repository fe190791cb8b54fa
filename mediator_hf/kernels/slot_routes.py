"""Say in tensors which deltas of a bank each token gets, so that no launch depends on that."""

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
