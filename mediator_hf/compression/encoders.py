"""Prices every way to store one delta, and later builds the one that the planner chose."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.checkpoints.streaming import Reader
from mediator_hf.job.context import Job
from mediator_hf.runtime.deltas import (
    Delta,
    Factors,
    Grid,
    Int4Factors,
    Sparse,
    Whole,
    factor_dtype,
)

from .grid import fit_grid
from .int4 import LowRankFit
from .planner import Candidate
from .sensitivity import Sensitivity, as_matrix

# An upper bound on what one buffer adds to a safetensors header, the index and the config.
ENTRY_BYTES = 200
# A further 1% of the model's size must buy an expert this many points of fidelity.
LEAST_GAIN = 0.03
RANK_STEP = 4
# By bits, about the least share of the error that a grid can leave.
GRID_SHARES = {1: 0.3, 2: 0.15}
DENSEST = 0.3
# Dropping this many low bits of a float32 sorts scores into bins of half an octave.
BIN_SHIFT = 22


def stored_bytes(kind: type[Delta], shape: torch.Size, size: int, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        blank = kind(shape, size, dtype)
    return sum(buffer.nbytes + ENTRY_BYTES for buffer in blank.buffers())


def linear_cost(kind: type[Delta], shape: torch.Size, dtype: torch.dtype) -> tuple[int, int]:
    """An encoding's bytes at size 0, and for each further unit of size."""
    fixed, first = (stored_bytes(kind, shape, size, dtype) for size in (0, 1))
    return fixed, first - fixed


def score_bins(delta: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry's cost if it is left out, ignoring correlations, and the bin of that cost."""
    scores = (as_matrix(delta) * columns).mul_(rows[:, None]).square_().flatten()
    return scores, scores.view(torch.int32) >> BIN_SHIFT


@dataclass
class Encoder:
    """One expert's tensor. What pricing works out waits in `spool` until the plan is made."""

    job: Job
    checkpoint: Checkpoint
    name: str
    read_centre: Reader
    spool: Path

    @property
    def dtype(self) -> torch.dtype:
        return self.job.pool.dtype

    def difference(self) -> Tensor:
        centre = self.read_centre(self.name).to(self.job.device)
        return self.job.read(self.checkpoint, self.name) - centre

    @cached_property
    def factors(self) -> tuple[Tensor, Tensor] | None:
        """An adapter's own form of the delta, which holds only around the base."""
        factors, base = self.checkpoint.factors(self.name), self.job.pool.base
        if factors and torch.equal(
            self.read_centre(self.name).float(), base.read(self.name).float()
        ):
            return factors
        return None

    def offers(self, sensitivity: Sensitivity, most_share: float, seed: int) -> list[Candidate]:
        """Nothing is fitted to more than `most_share` of the tensor's own bytes."""
        delta, shape = self.difference(), self.job.pool.shapes[self.name]
        whole = Candidate(shape.numel() * self.dtype.itemsize + ENTRY_BYTES, 0.0, Whole.encoding)
        tensor_bytes = whole.bytes
        if min(as_matrix(delta).shape) == 1:
            error = float(sensitivity.whiten(as_matrix(delta)).square().sum())
            return [Candidate(0, sensitivity.length(error)), whole]
        if self.factors:
            size = stored_bytes(Factors, shape, len(self.factors[1]), factor_dtype(self.dtype))
            whole = (
                Candidate(size, 0.0, Factors.encoding, keep=True) if size < whole.bytes else whole
            )
        scales = {"rows": sensitivity.rows.scales, "columns": sensitivity.columns.scales}
        sparse = list(self._sparse_shares(delta, **scales))
        fit = LowRankFit(delta, sensitivity, seed)
        error = sensitivity.length(fit.errors[0])
        most_bytes = min(most_share * tensor_bytes, whole.bytes)
        offers = [Candidate(0, error), *self._low_rank(fit, most_bytes, LEAST_GAIN / tensor_bytes)]
        for size, left, edge in sparse:
            offers.append(Candidate(size, error * max(left, 0.0) ** 0.5, Sparse.encoding, edge))
        fitted = fit.delta().state_dict() if fit.rank else {}
        del fit
        for grid, squared in self._grids(delta, sensitivity, offers, most_bytes):
            size = stored_bytes(Grid, shape, grid.size, grid.dtype)
            offers.append(Candidate(size, sensitivity.length(squared), Grid.encoding, grid.size))
            fitted |= grid.state_dict(prefix=f"{grid.size}.")
        save_file(scales | fitted, self.spool)
        return [*(offer for offer in offers if offer.bytes < whole.bytes), whole]

    def _sparse_shares(
        self, delta: Tensor, rows: Tensor, columns: Tensor
    ) -> Iterator[tuple[int, float, int]]:
        """The bytes and the share of the cost left, when entries are kept from each bin up."""
        scores, bins = (tensor.cpu() for tensor in score_bins(delta, rows, columns))
        counts, costs = torch.bincount(bins), torch.bincount(bins, scores).double()
        kept, left = counts.flip(0).cumsum(0).flip(0), (costs.cumsum(0) - costs) / costs.sum()
        fixed, each = linear_cost(Sparse, delta.shape, self.dtype)
        for edge in ((counts > 0) & (kept <= DENSEST * len(bins))).nonzero()[:, 0].tolist():
            yield fixed + each * int(kept[edge]), float(left[edge]), edge

    def _low_rank(
        self, fit: LowRankFit, most_bytes: float, least_gain: float
    ) -> Iterator[Candidate]:
        fixed, each = linear_cost(Int4Factors, fit.shape, torch.float32)
        most = min(int((most_bytes - fixed) / each), 2 * min(fit.residual.shape))
        gain = fit.errors[0]
        while fit.rank < most and gain > least_gain * each * fit.errors[0]:
            fit.grow(most - fit.rank)
            gain = fit.errors[-2] - fit.errors[-1]
        for rank, squared in enumerate(fit.errors):
            if rank and (rank < RANK_STEP or rank % RANK_STEP == 0):
                error = fit.sensitivity.length(squared)
                yield Candidate(fixed + rank * each, error, Int4Factors.encoding, rank)

    def _grids(
        self, delta: Tensor, sensitivity: Sensitivity, rivals: list[Candidate], most_bytes: float
    ) -> Iterator[tuple[Grid, float]]:
        """A grid is fitted only where the offers so far leave it a chance."""
        for bits, best_share in GRID_SHARES.items():
            size = stored_bytes(Grid, delta.shape, bits, torch.bfloat16)
            rival = min(offer.error for offer in rivals if offer.bytes <= size)
            if size <= most_bytes and rival > best_share * rivals[0].error:
                yield fit_grid(delta, sensitivity, bits)

    def encode(self, offer: Candidate) -> Delta:
        shape = self.job.pool.shapes[self.name]
        if offer.encoding == Whole.encoding:
            return Whole.of(self.checkpoint.read(self.name).to(self.dtype))
        if offer.encoding == Factors.encoding and self.factors:
            return Factors.of(
                shape, *(factor.to(factor_dtype(self.dtype)) for factor in self.factors)
            )
        stored = load_file(self.spool)
        if offer.encoding == Sparse.encoding:
            delta = self.difference()
            _, bins = score_bins(delta, stored["rows"].to(delta), stored["columns"].to(delta))
            return Sparse.of(delta, bins >= offer.setting, self.dtype)
        if offer.encoding == Grid.encoding:
            own = {key[2:]: value for key, value in stored.items() if key[0] == str(offer.setting)}
            return Grid(shape, offer.setting, torch.bfloat16, **own)
        return Int4Factors(shape, offer.setting, torch.float32, **stored).truncated(offer.setting)
