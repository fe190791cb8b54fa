"""Tell whether a stopped merge had the same inputs, options and code as this one."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.sources import locate
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.devices import BEST, best_device
from mediator_hf.options import MergeOptions
from mediator_hf.prompts import Example

LIBRARIES = ("torch", "transformers", "tokenizers")
CODE_SUFFIXES = (".py", ".c", ".txt", ".jinja")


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
    facts = (
        # What was read counts, and not how its path was typed.
        options.model_dump_json(exclude={"device", "prompts", "base", "experts", "accept_loss"}),
        options.has_budget,
        # A GPU that is busy for now must not cost the work that it did.
        (best_device() if options.device == BEST else device).type,
        [(files.owner, files.identity()) for files in models],
        examples,
    )
    return _digest([ascii(facts).encode(), _code_digest().encode()])


@cache
def _code_digest() -> str:
    """Return a digest of this package and its libraries' versions, which a process keeps."""
    package = Path(__file__).parents[1]
    code = sorted(path for path in package.rglob("*") if path.suffix in CODE_SUFFIXES)
    versions = (version(name).encode() for name in LIBRARIES)
    return _digest([*versions, *(path.read_bytes() for path in code)])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
