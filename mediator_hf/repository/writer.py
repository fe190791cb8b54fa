"""Write the weights and the config of a new merge."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from mediator_hf.checkpoints import Checkpoint, Pool
from mediator_hf.checkpoints.model.layout import ParameterLayout
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.runtime.configuration_mediator import SAMPLING_DEFAULTS, ExpertRecord
from mediator_hf.runtime.deltas import Delta, Whole
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.routers import Router

from .code import save_config_and_code
from .model import MediatorConfig
from .report.report import ExpertReport, LayerReport
from .storage.shards import (
    CENTRE,
    ROUTER,
    expert_prefix,
    finish_merge,
    shard_groups,
    shard_limit,
    write_shards,
)

# A parameter's centre, and the deltas of the experts that have one.
Split = Callable[[str], tuple[Tensor, Mapping[str, Delta]]]
# A delta's spec and bytes, by expert and then by tensor.
Written = dict[str, dict[str, tuple[str, int]]]
# This runs the named work, which writes those files, unless a stopped merge has finished it.
GetOrCompute = Callable[[str, Callable[[], Any], Callable[[], Iterable[Path]]], Any]


class Processes(Protocol):
    """The processes that share the writing. `map` deals out items, and all get every result."""

    @property
    def size(self) -> int: ...

    def map(
        self, work: Callable[[Any], Any], items: Sequence[Any], title: str | None = None
    ) -> list[Any]: ...

    def on_main_process(self, work: Callable[[], Any]) -> Any: ...


@dataclass
class RepositoryWriter:
    """Writes a merge into `folder` in parts, which can be read back until `finish` packs them.

    Every process calls the writing methods together, and learns of all that was written.
    """

    folder: Path
    pool: Pool
    experts: Mapping[str, Checkpoint]
    layout: ParameterLayout
    device: torch.device
    processes: Processes
    get_or_compute: GetOrCompute

    def __post_init__(self) -> None:
        self.written: Written = {expert: {} for expert in self.experts}
        # The deltas of the part that is being written.
        self._fresh: Written = {}
        self.files = TensorFiles([])
        self.indices = {name: index for index, name in enumerate(self.layout.parts)}

    def prefix(self, expert: str, name: str) -> str:
        return f"{expert_prefix(expert)}{self.indices[name]}."

    def write_centre(self, split: Split) -> None:
        """Write each parameter's centre, and any deltas, as `split(name)` gives them."""
        pool = self.pool

        def entries(names: list[str]) -> Iterator[tuple[str, Tensor]]:
            for name in names:
                if name not in self.indices:
                    yield CENTRE + name, self._shared_buffer(name)
                    continue
                centre, deltas = split(name)
                yield CENTRE + name, stored_as(centre, pool.dtype, name)
                for expert, delta in deltas.items():
                    yield from self._entries(expert, name, delta)

        groups = shard_groups(pool.shapes, pool.dtype)
        self._write(
            {f"centre-{n:05}": entries(names) for n, names in enumerate(groups)},
            "Writing the centre",
        )

    def write_deltas(self, deltas_of: Callable[[str], Iterator[tuple[str, Delta]]]) -> None:
        """Write every expert's deltas, which `deltas_of(expert)` yields by tensor name."""

        def entries(expert: str) -> Iterator[tuple[str, Tensor]]:
            for name, delta in deltas_of(expert):
                yield from self._entries(expert, name, delta)

        parts = {f"expert-{n:05}": entries(expert) for n, expert in enumerate(self.written)}
        self._write(parts, "Writing deltas")

    def write_router(self, router: Router) -> None:
        self._write({"router": iter(router.state_dict(prefix=ROUTER).items())}, None)

    def _entries(self, expert: str, name: str, delta: Delta) -> Iterator[tuple[str, Tensor]]:
        self._fresh.setdefault(expert, {})[name] = delta.spec, delta.nbytes
        yield from delta.state_dict(prefix=self.prefix(expert, name)).items()

    def _write(self, parts: dict[str, Iterator[tuple[str, Tensor]]], title: str | None) -> None:
        limit, files = shard_limit(self.pool.model_bytes), list[Path]()

        def write(part: str) -> Written:
            self._fresh = {}
            files[:] = write_shards(self.folder, part, parts[part], limit)
            return self._fresh

        def write_once(part: str) -> Written:
            return self.get_or_compute(part, lambda: write(part), lambda: files)

        for written in self.processes.map(write_once, [*parts], title):
            for expert, deltas in written.items():
                self.written[expert] |= deltas
        self.files = self.processes.on_main_process(
            lambda: TensorFiles(sorted(self.folder.glob("*.safetensors")))
        )

    def _shared_buffer(self, name: str) -> Tensor:
        buffer = self.pool.base.read(name)
        for expert, checkpoint in self.pool.experts.items():
            if not (checkpoint.inherits(name) or is_same_buffer(checkpoint.read(name), buffer)):
                raise CheckpointError(f"{expert}: {name} differs, but a buffer cannot be routed")
        return buffer

    def centre(self, name: str) -> Tensor:
        return self.files.read(CENTRE + name)

    def weight(self, expert: str, name: str) -> Tensor:
        """Return a tensor as the written model has it when forced to `expert`."""
        centre = self.centre(name)
        if name not in self.written[expert]:
            return centre
        spec, _ = self.written[expert][name]
        prefix = self.prefix(expert, name)
        with torch.device("meta"):
            fields = Delta.from_spec(spec, centre.shape).layout()
        stored = {field: self.files.read(prefix + field) for field in fields}
        return with_delta(centre, Delta.from_spec(spec, centre.shape, **stored), self.device)

    def describe_experts(self, entries: Iterable[ExpertReport]) -> None:
        """Fill in the sizes and encodings of the deltas that were written for these `entries`."""
        for entry in entries:
            written = self.written.get(entry.name, {})
            by_part: Counter[str] = Counter()
            for name, (_, size) in written.items():
                by_part[self.layout.parts[name]] += size
            encodings = Counter(spec.split(":")[0] for spec, _ in written.values())
            entry.bytes, entry.bytes_by_part = by_part.total(), dict(sorted(by_part.items()))
            entry.tensors_by_encoding = dict(sorted(encodings.items()))

    def layer_reports(self, conflicts: Sequence[float] | None) -> list[LayerReport]:
        """Return each decoder layer's conflict, and the bytes of all its deltas."""
        sizes: Counter[str] = Counter()
        for written in self.written.values():
            sizes.update({name: size for name, (_, size) in written.items()})
        return [
            LayerReport(
                conflict=conflicts[index] if conflicts else None,
                bytes=sum(sizes[name] for name in names),
            )
            for index, names in enumerate(self.layout.layers)
        ]

    def record(self, name: str, expert_id: str, form: Any) -> ExpertRecord:
        """Return the config's record of an expert, with the deltas that are written so far."""
        expert, written = self.experts[name], self.written[name]
        return ExpertRecord(
            name=name,
            id=expert_id,
            deltas=[written[tensor][0] if tensor in written else None for tensor in self.indices],
            end_tokens=list(expert.end_tokens),
            unknown_tokens=[list(span) for span in expert.unknown_tokens],
            prompt_form=form,
            sampling=expert.sampling,
        )

    def finish(self, router: Router | None, forms: Mapping[str, Any], **settings: Any) -> None:
        """Pack the weights, and write the config and the code. Only one process calls this.

        `forms` are the experts' prompt forms by name. `settings` are further fields of the config.
        """
        ids = finish_merge(self.folder, self.experts)
        sampling = [expert.sampling for expert in self.experts.values()]
        config = MediatorConfig(
            text_config=self.pool.config,
            experts=[self.record(name, ids.experts[name], forms[name]) for name in self.experts],
            tensor_names=list(self.indices),
            shard_ids=ids.centre + ids.router,
            router=router.settings if router else None,
            shared_sampling=shared_sampling(sampling, self.pool.generation_config.to_diff_dict()),
            dtype=self.pool.dtype,
            **settings,
        )
        save_config_and_code(config, self.folder)


def is_same_buffer(first: Tensor, second: Tensor) -> bool:
    """Return whether two buffers are equal, apart from the rounding of either one's dtype."""
    return first.to(second).equal(second) or second.to(first).equal(first)


def with_delta(centre: Tensor, delta: Delta, device: torch.device) -> Tensor:
    """Return centre + delta in fp32 as the runtime does, but with one large tensor, not three."""
    if isinstance(delta, Whole):
        return delta.tensor.to(device, torch.float32)
    centre = centre.to(device)
    weight = delta.to(device).dense(centre).contiguous()
    # It goes in pieces, since adding another dtype first converts all of it.
    pieces = (tensor.view(-1).split(2**18) for tensor in (weight, centre.contiguous()))
    for delta_piece, centre_piece in zip(*pieces, strict=True):
        delta_piece.add_(centre_piece)
    return weight


def shared_sampling(
    experts: Sequence[Mapping[str, Any]], shared: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings in which some expert differs from the `shared` generation config.

    Each gets a value, since a pipeline fills unset ones as if its caller had chosen them.
    """
    return {
        name: shared.get(name, default)
        for name, default in SAMPLING_DEFAULTS.items()
        if any(sampling.get(name) != shared.get(name) for sampling in experts)
    }


def stored_as(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return the tensor called `name` in `dtype`, unless that overflows."""
    rounded = tensor.to(dtype)
    if dtype == torch.float16 and not rounded.isfinite().all():
        raise CheckpointError(f"{name} overflows float16; merge with --dtype bfloat16")
    return rounded
