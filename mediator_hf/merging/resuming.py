"""Tells whether a stopped merge had the same inputs, options and code as this one."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import torch

import mediator_hf.runtime
from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.sources import locate
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.devices import BEST, best_device
from mediator_hf.options import MergeOptions
from mediator_hf.prompts import Example

LIBRARIES = ("torch", "transformers", "tokenizers")


def input_files(options: MergeOptions, metadata: InputMetadata) -> list[WatchedFiles]:
    """Return the files of every model that a merge reads."""
    if not options.encoder:
        return metadata.files
    return [*metadata.files, WatchedFiles("the router's encoder", locate(options.encoder))]


def fingerprint(
    options: MergeOptions,
    models: Sequence[WatchedFiles],
    examples: Mapping[str, list[Example]],
    device: torch.device,
) -> str:
    """Return a digest of all that decides the result."""
    package = Path(mediator_hf.runtime.__file__).parents[1]
    code = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".txt", ".jinja"))
    facts = (
        # What was read counts, and not how its path was typed.
        options.model_dump_json(exclude={"device", "prompts", "base", "experts", "accept_loss"}),
        options.has_budget,
        # A GPU that is busy for now must not cost the work that it did.
        (best_device() if options.device == BEST else device).type,
        [(files.owner, files.identity()) for files in models],
        examples,
        [version(name) for name in LIBRARIES],
    )
    return _digest([ascii(facts).encode(), *(path.read_bytes() for path in code)])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(own).digest() for own in parts)).hexdigest()
