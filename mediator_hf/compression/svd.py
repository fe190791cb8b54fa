"""Truncated SVDs: exact, randomized, and refined from an earlier estimate."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def truncated_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """(left, right) of the nearest matrix of that rank. A Gram matrix is the quick way there."""
    if matrix.shape[0] < matrix.shape[1]:
        left, right = truncated_svd(matrix.T, rank)
        return right.T, left.T
    directions = torch.linalg.eigh(matrix.T @ matrix).eigenvectors[:, -rank:]
    return matrix @ directions, directions.T


def randomized_svd(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Close to `truncated_svd`, with factors of equal size, as adapters in 16 bits need."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        left, strengths, right = torch.svd_lowrank(matrix, min(2 * rank, *matrix.shape), niter=4)
    roots = strengths[:rank].sqrt()
    return left[:, :rank] * roots, (right[:, :rank] * roots).T


def leading_directions(matrix: Tensor, start: Tensor, passes: int = 2) -> tuple[Tensor, Tensor]:
    """Left and right singular vectors as rows, by subspace iteration from the rows of `start`."""
    right = start
    for _ in range(passes):
        left = torch.linalg.qr(matrix @ right.T).Q.T
        right = left @ matrix
    turn = torch.linalg.eigh(right @ right.T).eigenvectors.flip(1).T
    return turn @ left, normalize(turn @ right, dim=1, eps=1e-30)
