"""Stores the entries of a delta that would cost the most to leave out."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from mediator_hf.compression.planner import Candidate
from mediator_hf.compression.sensitivity import as_matrix
from mediator_hf.runtime.deltas import BLOCK, Delta, Sparse

from .encoder import Encoder, ExpertTensor, Pricing, linear_cost

DENSEST = 0.3
# Dropping this many low bits of a float32 sorts scores into bins of half an octave.
BIN_SHIFT = 22


def pack_sparse(difference: Tensor, kept: Tensor, dtype: torch.dtype) -> Sparse:
    """Pack the entries of `difference` where `kept` is true."""
    width = difference.shape[-1] if difference.ndim else 1
    height, blocks = difference.numel() // width, math.ceil(width / BLOCK)
    rows, columns = kept.reshape(height, width).nonzero(as_tuple=True)
    counts = torch.bincount(rows * blocks + columns // BLOCK, minlength=height * blocks)
    return Sparse(
        difference.shape,
        len(rows),
        dtype,
        values=difference.reshape(height, width)[rows, columns].to(dtype),
        offsets=(columns % BLOCK).to(torch.uint8),
        counts=counts.view(height, blocks).to(torch.uint8),
    )


def score_bins(delta: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry's cost if it is left out, ignoring correlations, and the bin of that cost."""
    scores = (as_matrix(delta) * columns).mul_(rows[:, None]).square_().flatten()
    return scores, scores.view(torch.int32) >> BIN_SHIFT


class SparseEncoder(Encoder):
    """A candidate's setting is the lowest bin whose entries are kept."""

    delta_class = Sparse

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        delta, sensitivity = pricing.delta, pricing.sensitivity
        fitted |= {"rows": sensitivity.rows.scales, "columns": sensitivity.columns.scales}
        scores, bins = (tensor.cpu() for tensor in score_bins(delta, **fitted))
        counts, costs = torch.bincount(bins), torch.bincount(bins, scores).double()
        kept, left = counts.flip(0).cumsum(0).flip(0), (costs.cumsum(0) - costs) / costs.sum()
        fixed, each = linear_cost(Sparse, delta.shape, pricing.tensor.dtype)
        for edge in ((counts > 0) & (kept <= DENSEST * len(bins))).nonzero()[:, 0].tolist():
            error = pricing.candidates[0].error * max(float(left[edge]), 0.0) ** 0.5
            yield Candidate(fixed + each * int(kept[edge]), error, Sparse.encoding, edge)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        delta = tensor.difference()
        _, bins = score_bins(delta, fitted["rows"].to(delta), fitted["columns"].to(delta))
        return pack_sparse(delta, bins >= candidate.setting, tensor.dtype)
