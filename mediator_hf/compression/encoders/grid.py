"""Fit a delta in one, two or four bits an entry."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from mediator_hf.compression.calibration.moments import column_squares
from mediator_hf.compression.calibration.sensitivity import Sensitivity, as_matrix, squared_norm
from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.compression.planning.rescaling import ScaleCorrection
from mediator_hf.compression.rounding import (
    exponents_for,
    in_steps,
    nearest_levels,
    pack_planes,
    rounded,
)
from mediator_hf.devices import quick_dtype
from mediator_hf.runtime.deltas import Delta, Grid, channel_scales

from .encoder import Encoder, ExpertTensor, Pricing, stored_bytes

# Rows with no correlations are rounded apart, so they go in pieces that stay in the cache.
ENTRIES_AT_ONCE = 2**20
# In a wide model, iterations cost much more, and its fine-tunes lose less.
ITERATIONS, WIDE_ITERATIONS, WIDE = 8, 6, 2048
# For each number of bits, the first is the share of the error that the best even quantiser leaves
# of a Gaussian. The second is the share of the whole delta that a few iterations leave beyond that.
ERROR_SHARES = {1: (0.363, 0.011), 2: (0.119, 7e-4), 4: (0.0115, 5e-5)}
SAMPLED_ROWS = 32


def column_exponents(matrix: Tensor) -> Tensor:
    """Return one byte for each column, which encodes its norm."""
    return exponents_for(column_squares(matrix).sqrt())


def fit_grid(delta: Tensor, sensitivity: Sensitivity, bits: int) -> Grid:
    """Round a delta to `bits` an entry, with a step for each row and a scale for each column."""
    matrix, rows, columns = as_matrix(delta), sensitivity.rows, sensitivity.columns
    exponents = column_exponents(matrix)
    scales, midpoint = channel_scales(exponents), (2**bits - 1) / 2
    together = bool(len(rows.directions))
    iterations = WIDE_ITERATIONS if min(matrix.shape) >= WIDE else ITERATIONS
    codes, steps = [], []
    rows_at_once = len(matrix) if together else max(256, ENTRIES_AT_ONCE // len(scales))
    for wanted in matrix.split(rows_at_once):
        units = in_steps(wanted, scales, columns, bits)
        first_steps = (wanted / scales).norm(dim=1) / units.norm(dim=1).clamp(min=1e-30)
        row_side = (first_steps, rows) if together else None
        levels = rounded(units, bits, iterations, (scales, columns), row_side)
        codes.append(pack_planes((levels + midpoint).to(torch.uint8), bits))
        given = levels.mul_(scales).mul_(first_steps[:, None])
        steps.append(first_steps * _best_row_scales(wanted, given, sensitivity, together))
    stored = {"codes": torch.cat(codes), "steps": torch.cat(steps).bfloat16()}
    return Grid(delta.shape, bits, torch.bfloat16, exponents=exponents, **stored).cpu()


def _best_row_scales(
    wanted: Tensor, given: Tensor, sensitivity: Sensitivity, together: bool
) -> Tensor:
    """Return the number for each row of `given` that brings it nearest to `wanted`.

    Rows that were rounded `together` make up for each other's errors, and so get one number.
    """
    columns = sensitivity.columns

    def whiten(matrix: Tensor) -> Tensor:
        if together:
            return sensitivity.whiten(matrix)
        return columns.stretch_((matrix * columns.scales).to(quick_dtype(matrix)), 0.5)

    missed, given = whiten(wanted - given), whiten(given)
    overlaps, squares = ((matrix * given).sum(1).float() for matrix in (missed, given))
    ratios = overlaps.sum() / squares.sum() if together else overlaps / squares
    return 1 + ratios.nan_to_num(0.0, 0.0, 0.0)


def predicted_errors(pricing: Pricing) -> dict[int, float]:
    """Return the whitened squared error that `fit_grid` would leave, for each number of bits.

    At best, rounding errors cost what the typical direction does, and not what the delta's do.
    """
    rows, columns, matrix = pricing.sensitivity.rows, pricing.sensitivity.columns, pricing.matrix
    typical = rows.geometric_mean * columns.geometric_mean * squared_norm(pricing.scaled)
    scales = channel_scales(column_exponents(matrix))
    # A delta with long tails, or with many zeros, is rounded worse than a Gaussian.
    sample = matrix[:: max(1, len(matrix) // SAMPLED_ROWS)]
    weighted = sample * columns.scales
    weights, errors = weighted.square().sum(1), {}
    for bits, (gaussian, unconverged) in ERROR_SHARES.items():
        levels = nearest_levels(in_steps(sample, scales, columns, bits), bits)
        cosines = cosine_similarity(levels * scales * columns.scales, weighted, eps=1e-30)
        measured = float(((1 - cosines.square()) @ weights / weights.sum()).nan_to_num(0.0))
        errors[bits] = max(gaussian, measured) * typical + unconverged * pricing.squared_error
    return errors


class GridEncoder(Encoder):
    """This offers a candidate for each number of bits, which is its setting.

    Fitting is slow, so only the grids that a plan chooses are ever fitted.
    """

    delta_class = Grid
    fits_when_chosen = True

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        if stored_bytes(Grid, pricing.tensor.shape, 1, torch.bfloat16) > 2 * pricing.most_fitted:
            return
        for bits, squared_error in predicted_errors(pricing).items():
            size = stored_bytes(Grid, pricing.tensor.shape, bits, torch.bfloat16)
            yield Candidate(size, pricing.sensitivity.length(squared_error), Grid.encoding, bits)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        return fit_grid(tensor.difference(), tensor.sensitivity, candidate.setting)

    def corrected(self, delta: Delta, correction: ScaleCorrection) -> Delta:
        level, ramp = correction
        # A grid's shrinkage falls with each bit as its error does.
        delta.steps = delta.get_buffer("steps") * (1 + level + ramp / 4**delta.size)
        return delta
