"""Fits a delta in one or two bits an entry."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from mediator_hf.compression.planner import Candidate
from mediator_hf.compression.rescaling import ScaleCorrection
from mediator_hf.compression.rounding import exponents_for, pack_planes, rounded
from mediator_hf.compression.sensitivity import Sensitivity, as_matrix
from mediator_hf.runtime.deltas import Delta, Grid, channel_scales

from .encoder import Encoder, ExpertTensor, Pricing, stored_bytes

# Rows are rounded apart from each other, so a head can go in pieces.
ROWS_AT_ONCE = 4096
# By bits, about the least share of the error that a grid can leave.
BEST_SHARES = {1: 0.3, 2: 0.15}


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


class GridEncoder(Encoder):
    """A candidate's setting is its bits."""

    delta_class = Grid

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        """A grid is fitted only where the other encodings leave it a chance."""
        rivals, sensitivity = pricing.candidates, pricing.sensitivity
        for bits, best_share in BEST_SHARES.items():
            size = stored_bytes(Grid, pricing.delta.shape, bits, torch.bfloat16)
            rival = min(own.error for own in rivals if own.bytes <= size)
            if size <= pricing.most_bytes and rival > best_share * rivals[0].error:
                grid, squared_error = fit_grid(pricing.delta, sensitivity, bits)
                fitted |= grid.state_dict(prefix=f"{bits}.")
                yield Candidate(size, sensitivity.length(squared_error), Grid.encoding, bits)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        prefix = f"{candidate.setting}."
        own = {key.removeprefix(prefix): fitted[key] for key in fitted if key.startswith(prefix)}
        return Grid(tensor.shape, candidate.setting, torch.bfloat16, **own)

    def corrected(self, delta: Delta, correction: ScaleCorrection) -> Delta:
        level, ramp = correction
        # A grid's shrinkage falls with each bit as its error does.
        delta.steps = delta.get_buffer("steps") * (1 + level + ramp * 2 / 4**delta.size)
        return delta
