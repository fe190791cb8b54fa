"""A Mediator repository while it is being written."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from mediator_hf.job.context import Job
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.deltas import Delta
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.experts import blended
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routers import Router

from .shards import locate_tensors, read_tensor, shard_groups, shard_limit, write_shards

# A parameter's centre, and the deltas of the members that have one.
Split = Callable[[str], tuple[Tensor, Mapping[str, Delta]]]
# A delta's spec and bytes, by member and then by tensor.
Written = dict[str, dict[str, tuple[str, int]]]


class RepositoryWriter:
    """Every process calls the writing methods together, and learns of all that was written."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.written: Written = {member: {} for member in job.members}
        self.places: dict[str, Path] = {}

    @cached_property
    def indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.job.layout.parts)}

    def prefix(self, member: str, name: str) -> str:
        return f"experts.{list(self.written).index(member)}.{self.indices[name]}."

    def write_centre(self, split: Split) -> None:
        pool = self.job.pool

        def entries(names: list[str]) -> Iterator[tuple[str, Tensor]]:
            for name in names:
                if name not in self.indices:
                    yield f"backbone.{name}", self._shared_buffer(name)
                    continue
                centre, deltas = split(name)
                yield f"backbone.{name}", stored_as(centre, pool.dtype, name)
                for member, delta in deltas.items():
                    yield from self._entries(member, name, delta)

        groups = shard_groups(pool.shapes, pool.dtype)
        self._write({f"centre-{n:05}": entries(names) for n, names in enumerate(groups)}, "Merging")

    def write_deltas(self, deltas_of: Callable[[str], Iterator[tuple[str, Delta]]]) -> None:
        """`deltas_of(member)` yields tensor names with their deltas."""

        def entries(member: str) -> Iterator[tuple[str, Tensor]]:
            for name, delta in deltas_of(member):
                yield from self._entries(member, name, delta)

        parts = {f"expert-{n:05}": entries(member) for n, member in enumerate(self.written)}
        self._write(parts, "Writing deltas")

    def write_router(self, router: Router) -> None:
        self._write({"router": iter(router.state_dict(prefix="router.").items())}, None)

    def _entries(self, member: str, name: str, delta: Delta) -> Iterator[tuple[str, Tensor]]:
        self.written[member][name] = delta.spec, delta.nbytes
        yield from delta.state_dict(prefix=self.prefix(member, name)).items()

    def _write(self, parts: dict[str, Iterator[tuple[str, Tensor]]], title: str | None) -> None:
        job = self.job
        limit = shard_limit(job.pool.model_bytes)
        job.distributed.map(
            lambda part: write_shards(job.folder, part, parts[part], limit), [*parts], title
        )
        for written in job.distributed.map(lambda _: self.written, range(job.distributed.size)):
            for member, deltas in written.items():
                self.written[member] |= deltas
        self.places = job.distributed.on_main_process(lambda: locate_tensors(job.folder))

    def _shared_buffer(self, name: str) -> Tensor:
        buffer = self.job.pool.base.read(name)
        for expert, checkpoint in self.job.pool.experts.items():
            own = checkpoint.read(name)
            if not torch.equal(own, buffer.to(own.dtype)) and not torch.equal(
                own.to(buffer), buffer
            ):
                raise CheckpointError(f"{expert}: {name} differs, but a buffer cannot be routed")
        return buffer

    def centre(self, name: str) -> Tensor:
        return read_tensor(self.places[f"backbone.{name}"], f"backbone.{name}")

    def weight(self, member: str, name: str) -> Tensor:
        """A tensor as the written model has it when forced to `member`."""
        centre = self.centre(name)
        if name not in self.written[member]:
            return centre
        spec, _ = self.written[member][name]
        prefix = self.prefix(member, name)
        with torch.device("meta"):
            fields = Delta.from_spec(spec, centre.shape).layout()
        stored = {
            field: read_tensor(self.places[prefix + field], prefix + field) for field in fields
        }
        delta = Delta.from_spec(spec, centre.shape, **stored)
        return blended(centre.to(self.job.device, torch.float32), [(delta, 1.0)])

    def config(self, router: Router | None, temperature: float) -> MediatorConfig:
        job = self.job
        return MediatorConfig(
            text_config=job.pool.config,
            expert_names=list(job.members),
            fallback=job.fallback,
            tensor_names=list(self.indices),
            deltas=[
                [deltas[name][0] if name in deltas else None for name in self.indices]
                for deltas in self.written.values()
            ],
            router=router and router.settings,
            end_tokens=[member.end_tokens for member in job.members.values()],
            unknown_tokens=[member.unknown_tokens for member in job.members.values()],
            top_k=job.options.top_k,
            temperature=temperature,
            dtype=job.pool.dtype,
        )


def stored_as(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    rounded = tensor.to(dtype)
    if dtype == torch.float16 and not rounded.isfinite().all():
        raise CheckpointError(f"{name} overflows float16; merge with --dtype bfloat16")
    return rounded


def save_config_and_code(config: MediatorConfig, folder: Path) -> None:
    config.architectures = [MediatorForCausalLM.__name__]
    # It reads only the object's class and module, so the model need not be built.
    custom_object_save(object.__new__(MediatorForCausalLM), folder, config=config)
    config.save_pretrained(folder)
