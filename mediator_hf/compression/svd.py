"""Compute truncated SVDs: exactly, by random projection, or from an earlier estimate."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mediator_hf.devices import for_linalg


def truncated_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the factors, [rows, rank] and [rank, columns], of the nearest matrix of that rank.

    The Gram matrix of the shorter side is the quick way there.
    """
    if matrix.shape[0] < matrix.shape[1]:
        left, right = truncated_svd(matrix.T, rank)
        return right.T, left.T
    directions = torch.linalg.eigh(for_linalg(matrix.T @ matrix)).eigenvectors[:, -rank:].to(matrix)
    return matrix @ directions, directions.T


def randomized_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return about what `truncated_svd` does, as factors of equal size, which 16 bits need."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        left, strengths, right = torch.svd_lowrank(matrix, min(2 * rank, *matrix.shape), niter=4)
    roots = strengths[:rank].sqrt()
    return left[:, :rank] * roots, (right[:, :rank] * roots).T


def leading_directions(matrix: Tensor, start: Tensor, passes: int) -> tuple[Tensor, Tensor]:
    """Return left and right singular vectors, [count, rows] and [count, columns], best first.

    They are found by subspace iteration from `start`, which is [count, columns].
    """

    def orthonormal(vectors: Tensor) -> Tensor:
        return torch.linalg.qr(for_linalg(vectors).T).Q.T.to(matrix)

    # QR is the slow part, so only the shorter side's vectors get it.
    is_tall = matrix.shape[0] >= matrix.shape[1]
    wide, start = (matrix.T if is_tall else matrix), start.to(matrix)
    short = start
    if not is_tall:
        # Bringing the start to the shorter side counts as a pass.
        short, passes = orthonormal(start @ matrix.T), passes - 1
    for _ in range(passes):
        short = orthonormal(short @ wide @ wide.T)
    long = (short @ wide).float()
    turn = torch.linalg.eigh(for_linalg(long @ long.T)).eigenvectors.flip(1).T.to(long)
    short, long = turn @ short.float(), normalize(turn @ long, dim=1, eps=1e-30)
    return (long, short) if is_tall else (short, long)
