"""Compare the weights of the model that an adapter names with an input's, if both are here."""

import os
from contextlib import suppress

import torch
from torch import Tensor

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source, cached, locate
from mediator_hf.runtime.errors import CheckpointError

from .tensor_files import TensorFiles


def on_disk(claim: str) -> Source | None:
    """Return the folder, or the cached repository, of this name. Nothing is downloaded."""
    with suppress(CheckpointError), reading(claim):
        return locate(claim) if os.path.isdir(claim) else cached(claim, ["config.json"])  # noqa: PTH112
    return None


def equal_but_for_dtype(first: Tensor, second: Tensor) -> bool:
    """Return whether one tensor is the other, rounded to its dtype."""
    return torch.equal(first.to(second.dtype), second) or torch.equal(second.to(first.dtype), first)


def same_weights(first: Source, second: Source) -> bool | None:
    """Return whether two full models are one, or None if their files cannot show it."""
    if first.folder.resolve() == second.folder.resolve():
        return True
    with suppress(CheckpointError):
        if any(source.is_adapter or source.download_bytes() for source in (first, second)):
            return None
        ours, theirs = (TensorFiles(source.fetch_weights()) for source in (first, second))
        # A resized embedding or another spelling of a few names does not make another model.
        shared = [
            key
            for key, header in ours.headers.items()
            if key in theirs.headers and theirs.headers[key].shape == header.shape
        ]
        if 2 * len(shared) > len(ours.headers):
            return all(equal_but_for_dtype(ours.read(key), theirs.read(key)) for key in shared)
    return None
