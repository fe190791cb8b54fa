"""Resume a stopped run if it had the same inputs, options and code as this one."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.checkpoints.sources import locate
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.devices import BEST, best_device
from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.options import FOLDER_OPTIONS, MergeOptions
from mediator_hf.prompts import Example
from mediator_hf.repository.storage.staging import has_stopped_run, scratch_of

from .preflight import Preflight, announce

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
    # What was read counts, and not how its path was typed. Tuning keeps its results by their rows.
    unread = {"device", "prompts", "base", "experts", "accept_loss", "tune", *FOLDER_OPTIONS}
    return fingerprint_of(
        options.model_dump_json(exclude=unread),
        options.has_budget,
        options.exempts_adapters,
        # A GPU that is busy for now must not cost the work that it did.
        (best_device() if options.device == BEST else device).type,
        [(files.owner, files.identity()) for files in models],
        examples,
    )


def fingerprint_of(*facts: object) -> str:
    """Return a digest of some plain values, and of the code that will work on them."""
    return _digest([ascii(facts).encode(), _code_digest().encode()])


@contextmanager
def resumed_folder(preflight: Preflight, key: str, run: str) -> Iterator[Path]:
    """Yield the folder to write, with the work of a stopped `run` if that had the same `key`."""
    was_stopped = has_stopped_run(preflight.out)
    with preflight.writing(key) as folder:
        if ResumeCache(scratch_of(folder), folder).recover():
            announce([f"Resuming the {run} that was stopped."])
        elif was_stopped:
            cause = f"the stopped {run} left no work for these inputs and options"
            announce([f"Starting afresh: {cause}."])
        yield folder


@cache
def _code_digest() -> str:
    """Return a digest of this package and its libraries' versions, which a process keeps."""
    package = Path(__file__).parents[1]
    code = sorted(path for path in package.rglob("*") if path.suffix in CODE_SUFFIXES)
    versions = (version(name).encode() for name in LIBRARIES)
    return _digest([*versions, *(path.read_bytes() for path in code)])


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
