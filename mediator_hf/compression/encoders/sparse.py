"""Store the entries of a delta that would cost the most to leave out."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from mediator_hf.compression.calibration.sensitivity import as_matrix
from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.compression.rounding import pack_positions
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.sparse_delta import Sparse

from .encoder import Encoder, ExpertTensor, Pricing, linear_cost

DENSEST = 0.3
# Dropping this many low bits of a bfloat16 sorts sizes into bins of a quarter of an octave.
BIN_SHIFT = 5


def pack_sparse(difference: Tensor, kept: Tensor, dtype: torch.dtype) -> Sparse:
    """Pack the entries of `difference` where `kept` is true."""
    width = difference.shape[-1] if difference.ndim else 1
    height = difference.numel() // width
    rows, columns = kept.reshape(height, width).nonzero(as_tuple=True)
    return Sparse(
        difference.shape,
        len(rows),
        dtype,
        values=difference.reshape(height, width)[rows, columns].to(dtype),
        **pack_positions(rows, columns, height, width),
    )


def size_bins(scaled: Tensor) -> Tensor:
    """Return the bin of each entry's size, flattened.

    The square of that size is the cost of leaving the entry out, if errors are uncorrelated.
    """
    sizes = scaled.flatten().abs().to("cpu", torch.bfloat16)
    return sizes.view(torch.int16).bitwise_right_shift_(BIN_SHIFT)


class SparseEncoder(Encoder):
    """This offers a candidate for each bin of size. Its setting is the lowest bin that is kept."""

    delta_class = Sparse

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        bins = size_bins(pricing.scaled)
        counts = torch.bincount(bins)
        middles = (2 * torch.arange(len(counts), dtype=torch.int16) + 1) << (BIN_SHIFT - 1)
        costs = counts * middles.view(torch.bfloat16).double().square()
        # The first bin holds the entries that did not change.
        costs[0] = 0
        kept, left = counts.flip(0).cumsum(0).flip(0), (costs.cumsum(0) - costs) / costs.sum()
        fixed, each = linear_cost(Sparse, pricing.tensor.shape, pricing.tensor.dtype)
        for edge in ((counts > 0) & (kept <= DENSEST * len(bins))).nonzero()[:, 0].tolist():
            error = pricing.candidates[0].error * max(float(left[edge]), 0.0) ** 0.5
            yield Candidate(fixed + each * int(kept[edge]), error, Sparse.encoding, edge)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        delta = tensor.difference()
        bins = size_bins(tensor.sensitivity.scaled(as_matrix(delta)))
        return pack_sparse(delta.cpu(), bins >= candidate.setting, tensor.dtype)
