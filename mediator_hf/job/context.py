"""Gather all that a recipe needs into one `Job`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint, Pool, meta_model
from mediator_hf.checkpoints.model.layout import ParameterLayout
from mediator_hf.checkpoints.model.support import irregular_tensors
from mediator_hf.devices import cache_bytes, has_native_bfloat16
from mediator_hf.options import BASE_NAME, MergeOptions
from mediator_hf.prompts import Example, Sample
from mediator_hf.repository.storage.staging import scratch_of
from mediator_hf.repository.writer import RepositoryWriter

from .distributed import ONE_PROCESS, Distributed
from .expert_prompts import ExpertPrompts
from .resume_cache import ResumeCache


def routed_experts(options: MergeOptions, pool: Pool) -> dict[str, Checkpoint]:
    """Return all that a route can name: the fine-tunes, then the base if it is the fallback."""
    if options.fallback in pool.experts:
        return dict(pool.experts)
    return pool.experts | {BASE_NAME: pool.base}


@dataclass(frozen=True)
class Job:
    """The inputs of one merge or edit, and the places where it works.

    A recipe writes deltas for `experts` into `folder`. Unlike `pool.experts`, these include the
    base if it is the fallback. `scratch` is on the same disk, and is deleted afterwards.
    `stand_ins` are public prompts for the experts that have only a description, and `seconds` is
    the time of each stage so far.

    `dataclasses.replace` makes a changed copy cheaply, since the copy shares the `prompts`.
    """

    options: MergeOptions
    pool: Pool
    experts: Mapping[str, Checkpoint]
    prompts: ExpertPrompts
    folder: Path
    scratch: Path
    device: torch.device
    distributed: Distributed
    stand_ins: Mapping[str, list[str]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def create(
        cls,
        options: MergeOptions,
        pool: Pool,
        experts: Mapping[str, Checkpoint],
        loaded: Mapping[str, list[Example]],
        folder: Path,
        device: torch.device,
        distributed: Distributed = ONE_PROCESS,
        stored_wrappers: Sequence[str] = (),
        scratch: Path | None = None,
    ) -> Self:
        """Redact the `loaded` prompts, and return a job that writes into the staged `folder`."""
        prompts = ExpertPrompts(options, pool, loaded, stored_wrappers)
        scratch = scratch or scratch_of(folder)
        return cls(options, pool, experts, prompts, folder, scratch, device, distributed)

    @property
    def examples(self) -> dict[str, list[Example]]:
        """The redacted prompts, from which anything that is stored must be made."""
        return self.prompts.examples

    @property
    def samples(self) -> dict[str, list[Sample]]:
        """The redacted prompts as token ids."""
        return self.prompts.samples

    @property
    def private_examples(self) -> dict[str, list[Example]]:
        """The prompts as they were typed, which are only for measuring."""
        return self.prompts.private_examples

    @property
    def private_samples(self) -> dict[str, list[Sample]]:
        """The typed prompts as token ids."""
        return self.prompts.private_samples

    @property
    def embedding_rows(self) -> int:
        return self.prompts.embedding_rows

    @cached_property
    def layout(self) -> ParameterLayout:
        return ParameterLayout.of(meta_model(self.pool.config))

    @property
    def cache(self) -> ResumeCache:
        return ResumeCache(self.scratch, self.folder)

    @property
    def cache_bytes(self) -> int:
        """The memory that this process may fill with weights right now."""
        return cache_bytes(self.device) // self.distributed.size

    @property
    def quick_dtype(self) -> torch.dtype:
        """The dtype for passes that need only statistics or text.

        Recurrent layers and hand-written mixtures of experts do not all survive autocast, so models
        that have them stay in float32.
        """
        quick = has_native_bfloat16(self.device) and not irregular_tensors(self.pool.config)
        return torch.bfloat16 if quick else torch.float32

    @property
    def fallback(self) -> str:
        return self.options.fallback or BASE_NAME

    def repository_writer(self) -> RepositoryWriter:
        return RepositoryWriter(
            self.folder,
            self.pool,
            self.experts,
            self.layout,
            self.device,
            self.distributed,
            self.cache.get_or_compute,
        )

    def context_length(self, wanted: int) -> int:
        """Return `wanted`, or the model's limit on positions if that is less."""
        return min(wanted, getattr(self.pool.config, "max_position_embeddings", None) or wanted)

    def read(self, checkpoint: Checkpoint, name: str) -> Tensor:
        """Return a tensor in float32 on the job's device. It must not be changed in place."""
        return checkpoint.read(name).to(self.device, torch.float32)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the time that the block takes to `seconds[stage]`."""
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start
