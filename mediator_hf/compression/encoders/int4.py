"""Fit 4-bit low-rank factors to a delta, where its errors cost the most."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from mediator_hf.compression.calibration.sensitivity import (
    KroneckerFactor,
    Sensitivity,
    squared_norm,
)
from mediator_hf.compression.planning.planner import Candidate
from mediator_hf.compression.planning.rescaling import ScaleCorrection
from mediator_hf.compression.rounding import exponents_for, in_steps, nearest_levels, pack_planes
from mediator_hf.compression.svd import leading_directions
from mediator_hf.devices import for_linalg
from mediator_hf.runtime.deltas import MIDPOINT, Delta, Int4Factors, channel_scales

from .encoder import Encoder, ExpertTensor, Pricing, linear_cost

# Components are fitted in stages, each to what the rounded stages before it left. That gives the
# leading ones more bits in effect, and any prefix of the components is itself a good fit.
FIRST_STAGE, GROWTH = 8, 1.0
SMALLEST_LATER_STAGE = 24
OVERSAMPLING = 12
RANK_STEP = 4


def exponents_of(vectors: Tensor, side: KroneckerFactor) -> Tensor:
    """Return one byte for each channel's typical size in whitened vectors, [count, channels]."""
    squares = side.unwhiten(vectors).square()
    # Components are made equally long relative to the channels' rough sizes, then measured again.
    relative = (squares / squares.mean(0)).nan_to_num(0.0).mean(1, keepdim=True)
    sizes = (squares / relative).nan_to_num(0.0).mean(0).sqrt()
    return exponents_for(sizes)


def solved(gram: Tensor, targets: Tensor) -> Tensor:
    """Solve a least-squares problem, steadily even when components repeat each other."""
    steady = gram + 1e-4 * torch.eye(len(gram), device=gram.device)
    return torch.linalg.inv(for_linalg(steady)).to(gram) @ targets


def components(
    white: Tensor, scales: Tensor, side: KroneckerFactor
) -> tuple[Tensor, Tensor, Tensor]:
    """Round whitened vectors, [count, channels], to 4 bits.

    Return their levels, the whitened vectors of length 1 that those stand for, and the lengths,
    [count], that were divided out.
    """
    levels = nearest_levels(in_steps(side.unwhiten(white), scales, side, 4), 4)
    white = side.whiten(levels * scales)
    norms = white.norm(dim=1)
    return levels, white.div_(norms[:, None]), norms


class LowRankFit:
    """This fits rank-one components to a whitened delta, one stage at each call of `grow`.

    `errors[r]` is the whitened squared error with the first r components.
    """

    def __init__(
        self, shape: torch.Size, whitened: Tensor, sensitivity: Sensitivity, seed: int
    ) -> None:
        self.shape, self.sensitivity = shape, sensitivity
        self.generator = torch.Generator().manual_seed(seed)
        self.norm = squared_norm(whitened) ** 0.5
        self.residual = whitened / (self.norm or 1.0)
        self.errors = [self.norm**2]
        self.stages: list[tuple[Tensor, Tensor, Tensor]] = []
        self.start = self.residual[:0].float()
        left, self.start = self._directions(FIRST_STAGE + SMALLEST_LATER_STAGE)
        sides = ((left, sensitivity.rows), (self.start, sensitivity.columns))
        self.exponents = [exponents_of(vectors, side) for vectors, side in sides]

    @property
    def rank(self) -> int:
        return len(self.errors) - 1

    def _directions(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the residual's leading directions, starting from what earlier stages left."""
        count = min(count + OVERSAMPLING, *self.residual.shape)
        kept = self.start[:count]
        fresh = torch.randn(count - len(kept), self.residual.shape[1], generator=self.generator)
        start = torch.cat([kept, fresh.to(kept)])
        return leading_directions(self.residual, start, passes=2 if len(fresh) else 1)

    def grow(self, most: int) -> None:
        """Add one stage of at most `most` components."""
        wanted = max(SMALLEST_LATER_STAGE, round(GROWTH * self.rank)) if self.rank else FIRST_STAGE
        count = min(wanted, most, *self.residual.shape)
        directions = self._directions(count)[1] if self.rank else self.start
        self.start = torch.cat([directions, self.start[len(directions) :]])[count:]
        rows, columns = self.sensitivity.rows, self.sensitivity.columns
        row_scales, column_scales = map(channel_scales, self.exponents)

        right, white_right, right_norms = components(directions[:count], column_scales, columns)
        right_gram, dtype = white_right @ white_right.T, self.residual.dtype
        projected = (white_right.to(dtype) @ self.residual.T).float()
        left, white_left, left_norms = components(solved(right_gram, projected), row_scales, rows)

        gram, overlaps = right_gram * (white_left @ white_left.T), (white_left * projected).sum(1)
        strengths = solved(gram, overlaps)
        self.residual.addmm_((white_left.T * strengths).to(dtype), white_right.to(dtype), alpha=-1)
        gains = strengths * (2 * overlaps - (gram + gram.tril(-1) - gram.triu(1)) @ strengths)
        # Counted back from the measured end, since small errors are lost in the rounding of gains.
        still_to_gain = (gains.flip(0).cumsum(0).flip(0) - gains).clamp(min=0)
        self.errors += ((squared_norm(self.residual) + still_to_gain) * self.norm**2).tolist()
        packed = [pack_planes((levels + MIDPOINT).to(torch.uint8), 4) for levels in (left, right)]
        self.stages.append((packed[0], packed[1], strengths * self.norm / left_norms / right_norms))

    def delta(self) -> Int4Factors:
        """Return all the components so far as a delta."""
        left, right, strengths = (
            torch.cat(parts).cpu() for parts in zip(*self.stages, strict=True)
        )
        exponents = torch.cat(self.exponents).cpu()
        return Int4Factors(
            self.shape, self.rank, torch.float32,
            left=left, right=right, strengths=strengths, exponents=exponents,
        )  # fmt: skip


def leading_components(shape: torch.Size, rank: int, fitted: Mapping[str, Tensor]) -> Int4Factors:
    """Return the delta that is made of the first `rank` components of a fit."""
    leading = {name: fitted[name][:rank] for name in ("left", "right", "strengths")}
    return Int4Factors(shape, rank, torch.float32, exponents=fitted["exponents"], **leading)


class Int4Encoder(Encoder):
    """This fits components while they are worth their bytes. A candidate's setting is its rank."""

    delta_class = Int4Factors

    def candidates(self, pricing: Pricing, fitted: dict[str, Tensor]) -> Iterator[Candidate]:
        tensor, sensitivity = pricing.tensor, pricing.sensitivity
        if pricing.max_rank == 0:
            return
        fit = LowRankFit(tensor.shape, pricing.whitened, sensitivity, tensor.job.options.seed)
        fixed, each = linear_cost(Int4Factors, fit.shape, torch.float32)
        most = min(int((pricing.most_bytes - fixed) / each), 2 * min(fit.residual.shape))
        most = min(most, pricing.max_rank or most)
        least_gain = pricing.least_gain / tensor.whole_bytes * each * fit.errors[0]
        while fit.rank < most:
            fit.grow(most - fit.rank)
            before, last = (
                Candidate(fixed + rank * each, sensitivity.length(fit.errors[rank]))
                for rank in (fit.rank - 1, fit.rank)
            )
            if fit.errors[-2] - fit.errors[-1] <= least_gain or pricing.overtakes(before, last):
                break
        if fit.rank:
            fitted |= fit.delta().state_dict()
        for rank, squared_error in enumerate(fit.errors):
            if rank and (rank < RANK_STEP or rank % RANK_STEP == 0 or rank == pricing.max_rank):
                error = sensitivity.length(squared_error)
                yield Candidate(fixed + rank * each, error, Int4Factors.encoding, rank)

    def encode(
        self, tensor: ExpertTensor, candidate: Candidate, fitted: Mapping[str, Tensor]
    ) -> Delta:
        return leading_components(tensor.shape, candidate.setting, fitted)

    def corrected(self, delta: Delta, correction: ScaleCorrection) -> Delta:
        level, ramp = correction
        scales = 1 + level + torch.linspace(0, ramp, delta.size)
        delta.strengths = delta.get_buffer("strengths") * scales
        return delta
