"""Fits a delta in one or two bits an entry."""

import torch
from torch import Tensor

from mediator_hf.runtime.deltas import Grid, channel_scales, pack_planes

from .rounding import exponents_for, rounded
from .sensitivity import Sensitivity, as_matrix

# Rows are rounded apart from each other, so a head can go in pieces.
ROWS_AT_ONCE = 4096


def fit_grid(delta: Tensor, sensitivity: Sensitivity, bits: int) -> tuple[Grid, float]:
    """The grid, and its whitened squared error."""
    matrix, columns = as_matrix(delta), sensitivity.columns
    exponents = exponents_for(matrix.norm(dim=0))
    scales, midpoint = channel_scales(exponents), (2**bits - 1) / 2
    codes, steps, missed = [], [], torch.empty_like(matrix)
    for rows, own_missed in zip(
        matrix.split(ROWS_AT_ONCE), missed.split(ROWS_AT_ONCE), strict=True
    ):
        levels = rounded(rows, scales, columns, bits)
        wanted, given = columns.whiten(rows), columns.whiten(levels * scales)
        steps.append(((wanted * given).sum(1) / given.square().sum(1)).bfloat16())
        codes.append(pack_planes((levels + midpoint).to(torch.uint8), bits))
        torch.addcmul(wanted, given, steps[-1][:, None].float(), value=-1, out=own_missed)
    stored = {"codes": torch.cat(codes), "steps": torch.cat(steps), "exponents": exponents}
    error = float(sensitivity.whiten_rows(missed).norm()) ** 2
    return Grid(delta.shape, bits, torch.bfloat16, **stored).cpu(), error
