"""A Mediator repository while it is being written."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from mediator_hf.checkpoints import Checkpoint, Pool
from mediator_hf.checkpoints.model.layout import ParameterLayout
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS, MediatorConfig
from mediator_hf.runtime.deltas import Delta, Whole
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.shard_ids import shard_ids

from .report.report import ExpertReport, LayerReport
from .storage.shards import finish_shards, part_files, shard_groups, shard_limit, write_shards

# A parameter's centre, and the deltas of the members that have one.
Split = Callable[[str], tuple[Tensor, Mapping[str, Delta]]]
# A delta's spec and bytes, by member and then by tensor.
Written = dict[str, dict[str, tuple[str, int]]]
# Runs the work of that name, which writes those files, unless a stopped merge has finished it.
Once = Callable[[str, Callable[[], Any], Callable[[], Iterable[Path]]], Any]


class Processes(Protocol):
    """Those that share the writing. `map` deals out items, and gives everyone all the results."""

    @property
    def size(self) -> int: ...

    def map(
        self, work: Callable[[Any], Any], items: Sequence[Any], title: str | None = None
    ) -> list[Any]: ...

    def on_main_process(self, work: Callable[[], Any]) -> Any: ...


@dataclass
class RepositoryWriter:
    """Every process calls the writing methods together, and learns of all that was written."""

    folder: Path
    pool: Pool
    members: Mapping[str, Checkpoint]
    layout: ParameterLayout
    device: torch.device
    processes: Processes
    once: Once

    def __post_init__(self) -> None:
        self.written: Written = {member: {} for member in self.members}
        # The deltas of the part that is being written.
        self._fresh: Written = {}
        self.files = TensorFiles([])
        self.indices = {name: index for index, name in enumerate(self.layout.parts)}

    def prefix(self, member: str, name: str) -> str:
        return f"experts.{list(self.written).index(member)}.{self.indices[name]}."

    def write_centre(self, split: Split) -> None:
        pool = self.pool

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
        self._write(
            {f"centre-{n:05}": entries(names) for n, names in enumerate(groups)},
            "Writing the centre",
        )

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
        self._fresh[member][name] = delta.spec, delta.nbytes
        yield from delta.state_dict(prefix=self.prefix(member, name)).items()

    def _write(self, parts: dict[str, Iterator[tuple[str, Tensor]]], title: str | None) -> None:
        limit = shard_limit(self.pool.model_bytes)

        def write(part: str) -> Written:
            self._fresh = {member: {} for member in self.members}
            write_shards(self.folder, part, parts[part], limit)
            return self._fresh

        def write_once(part: str) -> Written:
            return self.once(part, lambda: write(part), lambda: part_files(self.folder, part))

        for written in self.processes.map(write_once, [*parts], title):
            for member, deltas in written.items():
                self.written[member] |= deltas
        self.files = self.processes.on_main_process(
            lambda: TensorFiles(sorted(self.folder.glob("*.safetensors")))
        )

    def _shared_buffer(self, name: str) -> Tensor:
        buffer = self.pool.base.read(name)
        for expert, checkpoint in self.pool.experts.items():
            own = checkpoint.read(name)
            if not torch.equal(own, buffer.to(own.dtype)) and not torch.equal(
                own.to(buffer), buffer
            ):
                raise CheckpointError(f"{expert}: {name} differs, but a buffer cannot be routed")
        return buffer

    def centre(self, name: str) -> Tensor:
        return self.files.read(f"backbone.{name}")

    def weight(self, member: str, name: str) -> Tensor:
        """A tensor as the written model has it when forced to `member`."""
        centre = self.centre(name)
        if name not in self.written[member]:
            return centre
        spec, _ = self.written[member][name]
        prefix = self.prefix(member, name)
        with torch.device("meta"):
            fields = Delta.from_spec(spec, centre.shape).layout()
        stored = {field: self.files.read(prefix + field) for field in fields}
        return with_delta(centre, Delta.from_spec(spec, centre.shape, **stored), self.device)

    def describe_members(self, entries: Iterable[ExpertReport]) -> None:
        """Fill in the sizes and encodings of those that are members."""
        for entry in entries:
            written = self.written.get(entry.name, {})
            by_part: Counter[str] = Counter()
            for name, (_, size) in written.items():
                by_part[self.layout.parts[name]] += size
            encodings = Counter(spec.split(":")[0] for spec, _ in written.values())
            entry.bytes, entry.bytes_by_part = by_part.total(), dict(sorted(by_part.items()))
            entry.tensors_by_encoding = dict(sorted(encodings.items()))

    describe_experts = describe_members

    def finish(self, router: Router | None, forms: Mapping[str, Any], **settings: Any) -> None:
        finish_shards(self.folder)
        config = self.config(router, prompt_forms=list(forms.values()), **settings)
        save_config_and_code(config, self.folder)

    def layer_reports(self, conflicts: Sequence[float] | None) -> list[LayerReport]:
        members = self.written.values()
        return [
            LayerReport(
                conflict=conflicts[index] if conflicts else None,
                bytes=sum(own[name][1] for own in members for name in names if name in own),
            )
            for index, names in enumerate(self.layout.layers)
        ]

    def config(self, router: Router | None, **settings: Any) -> MediatorConfig:
        sampling = [member.sampling for member in self.members.values()]
        return MediatorConfig(
            text_config=self.pool.config,
            expert_names=list(self.members),
            tensor_names=list(self.indices),
            deltas=[
                [deltas[name][0] if name in deltas else None for name in self.indices]
                for deltas in self.written.values()
            ],
            router=router and router.settings,
            end_tokens=[member.end_tokens for member in self.members.values()],
            unknown_tokens=[member.unknown_tokens for member in self.members.values()],
            expert_sampling=sampling,
            shared_sampling=shared_sampling(sampling, self.pool.generation_config.to_diff_dict()),
            dtype=self.pool.dtype,
            **settings,
        )


def with_delta(centre: Tensor, delta: Delta, device: torch.device) -> Tensor:
    """As the runtime blends them in fp32, with one large tensor in place of three."""
    if isinstance(delta, Whole):
        return delta.tensor.to(device, torch.float32)
    centre = centre.to(device)
    weight = delta.to(device).dense(centre).contiguous()
    # In pieces, since adding another dtype first converts all of it.
    for own, other in zip(
        *(t.view(-1).split(2**18) for t in (weight, centre.contiguous())), strict=True
    ):
        own.add_(other)
    return weight


def shared_sampling(
    members: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings in which some member differs from the `shared` generation config.

    Each gets a value, since a pipeline fills unset ones as if its caller had chosen them.
    """
    return {
        name: shared.get(name, default)
        for name, default in SAMPLING_DEFAULTS.items()
        if any(own.get(name) != shared.get(name) for own in members)
    }


def stored_as(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    rounded = tensor.to(dtype)
    if dtype == torch.float16 and not rounded.isfinite().all():
        raise CheckpointError(f"{name} overflows float16; merge with --dtype bfloat16")
    return rounded


def save_config_and_code(config: MediatorConfig, folder: Path) -> None:
    """The shards must be finished."""
    config.shard_ids = shard_ids(folder.glob("*.safetensors"))
    config.architectures = [MediatorForCausalLM.__name__]
    # It reads only the object's class and module, so the model need not be built.
    custom_object_save(object.__new__(MediatorForCausalLM), folder, config=config)
    config.save_pretrained(folder)
