"""Tells whether a stopped merge had the same inputs, options and code as this one."""

import hashlib
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

import torch

import mediator_hf.runtime
from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.sources import Source, locate
from mediator_hf.devices import BEST, best_device
from mediator_hf.options import MergeOptions
from mediator_hf.prompts import Example

LIBRARIES = ("torch", "transformers", "tokenizers")


def fingerprint(
    options: MergeOptions,
    metadata: InputMetadata,
    examples: Mapping[str, list[Example]],
    device: torch.device,
) -> str:
    """A digest of all that decides the result. The inputs' weights must have been fetched."""
    sources = [member.source for member in metadata.members.values()]
    sources += [locate(options.encoder)] if options.encoder else []
    package = Path(mediator_hf.runtime.__file__).parents[1]
    code = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".txt", ".jinja"))
    facts = (
        # What was read counts, and not how its path was typed.
        options.model_dump_json(exclude={"device", "prompts", "base", "experts"}),
        [*metadata.members],
        options.has_budget,
        # A GPU that is busy for now must not cost the work that it did.
        (best_device() if options.device == BEST else device).type,
        [*map(_identity, sources)],
        examples,
        [version(name) for name in LIBRARIES],
    )
    return _digest([ascii(facts).encode(), *(path.read_bytes() for path in code)])


def _identity(source: Source) -> object:
    """A commit on the Hub, or the size and time of change of each of a folder's files."""
    if source.hub_id and source.revision:
        return source.hub_id, source.revision
    # The merge's own log may be among them.
    names = sorted(name for name in source.sizes if not name.endswith((".log", ".out", ".err")))
    found = {name: (source.folder / name).stat() for name in names}
    return source.folder.resolve(), {name: (s.st_size, s.st_mtime_ns) for name, s in found.items()}


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(own).digest() for own in parts)).hexdigest()
