"""Stand in for a model's experts, and keep in memory only those that are used the most."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from .configuration_mediator import ExpertRecord, MediatorConfig
from .deltas import Delta, Whole
from .errors import ExpertError, OptionError, RepositoryError
from .expert_files import WHOLE_SUFFIX, ExpertFiles
from .expert_memory import Claim, ExpertMemory, Page, size_text
from .experts import Experts, blank_delta
from .files import EXPERT_SHARD, NO_DELTAS
from .footprints import footprint, lies_by_component
from .wording import BASE_NAME

# Unless `expert_memory` is given, a model with more experts loads each when it is first used.
MOST_LOADED_AT_ONCE = 256
ALL = "all"


def parse_memory(value: Any) -> Any:
    """Return the ExpertMemory for a value of `expert_memory`, or the value if it gives no size."""
    if value is None or value == ALL or isinstance(value, ExpertMemory):
        return value
    limit = value if type(value) in (int, float) else 0
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(value).strip().upper()):
        limit = float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")
    if not limit >= 1:
        raise OptionError(
            f"expert_memory must be a size such as '2GB', a number of bytes or {ALL!r}; "
            f"got {value!r}."
        )
    return ExpertMemory(limit if math.isinf(limit) else round(limit))


def memory_for(config: MediatorConfig, parsed: Any) -> ExpertMemory | None:
    """Return the memory into which a model pages its experts, or None if it loads them all."""
    # The last record is the fallback's.
    if parsed is None and len(config.experts) - 1 > MOST_LOADED_AT_ONCE:
        return ExpertMemory(math.inf)
    return parsed if isinstance(parsed, ExpertMemory) else None


class PagedExperts(Experts):
    """Reads an expert from its file when a call needs it, into a `memory` that may drop it again.

    The deltas are no modules of the model. They get their place when they are read: `dtype` for
    tensors that are stored whole, and one of `devices` for each of the config's `tensor_names`.
    """

    files: ExpertFiles

    def __init__(self, config: MediatorConfig, backbone: nn.Module, memory: ExpertMemory) -> None:
        super().__init__(config)
        self.config, self.memory, self.dtype = config, memory, torch.get_default_dtype()
        self.devices = [torch.device("cpu")] * len(config.tensor_names)
        self.fast_kernels = config.fast_kernels
        self.records = {e.id: e for e in config.experts if e.id != NO_DELTAS or any(e.deltas)}
        # Adapters that were trained alike have the same specs, which are then looked at once.
        rows = Counter(tuple(record.deltas) for record in self.records.values())
        self.spec_counts = Counter[tuple[int, str]]()
        for row, count in rows.items():
            self.spec_counts.update({(i, spec): count for i, spec in enumerate(row) if spec})
        self.blanks: dict[tuple[int, str], Delta] = {}
        alike: dict[tuple[str, Any], Delta] = {}
        shapes = {name: p.shape for name, p in backbone.named_parameters(remove_duplicate=False)}
        with torch.device("meta"):
            for index, spec in self.spec_counts:
                name = config.tensor_names[index]
                if (key := (spec, shapes.get(name))) not in alike:
                    alike[key] = blank_delta(spec, name, backbone)
                self.blanks[index, spec] = alike[key]
        self.pages: dict[str, Page] = {}
        self.checked_ids: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Make a copy of the model start with no expert in memory."""
        return vars(self) | {"pages": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_pages()

    @property
    def is_bounded(self) -> bool:
        return self.memory.limit < math.inf

    def bytes_by_tensor(self) -> dict[int, int]:
        totals = Counter[int]()
        for (index, spec), count in self.spec_counts.items():
            totals[index] += count * self.blanks[index, spec].nbytes
        share = min(1.0, self.memory.limit / max(totals.total(), 1))
        return {index: math.ceil(share * nbytes) for index, nbytes in totals.items()}

    def open(self, files: ExpertFiles, devices: Sequence[Any], settings: MediatorConfig) -> None:
        """Say where the deltas are and where they go, and refuse a memory that is too small.

        `settings` is the config with what the caller has chosen.
        """
        self.files, self.devices = files, [torch.device(device) for device in devices]
        self.fast_kernels = settings.fast_kernels
        self._make_pages()
        if (needed := self.largest_route(settings)) > self.memory.limit:
            raise OptionError(
                f"expert_memory is {size_text(self.memory.limit)}, but the experts of one route "
                f"can take {size_text(needed)}. Give it at least that."
            )

    def largest_route(self, config: MediatorConfig) -> int:
        """Return the most bytes that the experts of a route from the router or a topic take."""
        pages = {e.name: self.pages[e.id] for e in config.experts if e.id in self.pages}
        blended = list(config.fallback_blend or ())
        others = sorted(pages.keys() - blended, key=lambda name: -pages[name].nbytes)
        routes = [[*others[: config.top_k], *blended]] if config.router else [others[:1], blended]
        routes += [[*mix["coefficients"], BASE_NAME] for mix in config.mixes.values()]
        used = ({pages[name] for name in route if name in pages} for route in routes)
        return max(sum(page.nbytes for page in each) for each in used)

    def claim(self, experts: Iterable[int]) -> Claim:
        """Ask for some experts without blocking. The caller must release the claim."""
        return self.memory.claim(self._pages_of(experts))

    @contextmanager
    def holding(self, context: Any) -> Iterator[None]:
        pages = self._pages_of(context.chosen)
        with nullcontext() if context.is_claimed else self.memory.holding(pages):
            try:
                yield
            finally:
                # Plans hold deltas. A continuous batch has claims of its own, so it keeps them.
                if not (context.generating and context.lengths):
                    context.drop_plans()
                # Gradients need other products than those for which there is room.
                if torch.is_grad_enabled() and not context.generating and self.is_bounded:
                    for page in pages:
                        for delta in page.deltas.values():
                            delta.mark_changed()

    def delta(self, expert: int, tensor: str) -> Delta | None:
        if (page := self.pages.get(self.ids[expert])) is None:
            return None
        if (deltas := page.deltas) is None:
            with self.memory.holding(self._pages_of([expert])):
                deltas = page.deltas
        return deltas.get(tensor)

    def is_loaded(self, expert: int) -> bool:
        return (page := self.pages.get(self.ids[expert])) is None or page.deltas is not None

    def deltas_to_change(self, tensor: str) -> list[Delta]:
        name = self.config.tensor_names[index := int(tensor)]
        if any(i == index and isinstance(blank, Whole) for (i, _), blank in self.blanks.items()):
            raise OptionError(
                f"Some experts store {name} whole, and would lose this change when they are next "
                f"read from their files. Load the model with expert_memory={ALL!r}."
            )
        loaded = (page.deltas or {} for page in self.pages.values())
        return [deltas[tensor] for deltas in loaded if tensor in deltas]

    def unload(self) -> None:
        """Drop every expert that no call is using."""
        self.memory.unload(self.pages.values())

    def check_files(self) -> bool:
        is_cast = False
        for record in self.records.values():
            wholes = (v for k, v in self._read_to_save(record).items() if k.endswith(WHOLE_SUFFIX))
            is_cast |= any(not whole.to(self.dtype).equal(whole) for whole in wholes)
        return is_cast

    def tensors_to_save(self, expert_id: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        record = self.records.get(expert_id)
        return {} if record is None else self._read_to_save(record, self.dtype)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        # The centre has changed, and weights that were folded from it go with their deltas.
        self.unload()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Note where a move or a cast puts each tensor, and read the deltas anew from then on."""
        moved = {old: fn(torch.empty(0, dtype=self.dtype, device=old)) for old in {*self.devices}}
        if any((new.device, new.dtype) != (old, self.dtype) for old, new in moved.items()):
            self.dtype = moved[self.devices[0]].dtype
            self.devices = [moved[device].device for device in self.devices]
            if self.pages:
                self.unload()
                self._make_pages()
        return self

    def _make_pages(self) -> None:
        @functools.cache
        def delta_bytes(blank: Delta, device: torch.device) -> int:
            like = torch.empty(0, dtype=self.dtype, device=device)
            return footprint(blank, like, self.on_host, self.fast_kernels)

        @functools.cache
        def expert_bytes(row: tuple[str | None, ...]) -> int:
            specs = ((index, spec) for index, spec in enumerate(row) if spec)
            return sum(delta_bytes(self.blanks[key], self.devices[key[0]]) for key in specs)

        self.pages = {
            expert_id: Page(
                expert_bytes(tuple(record.deltas)), functools.partial(self._read, record)
            )
            for expert_id, record in self.records.items()
        }

    def _pages_of(self, experts: Iterable[int]) -> dict[Page, str]:
        ids = ((self.ids[expert], expert) for expert in experts)
        return {self.pages[i]: self.config.experts[e].name for i, e in ids if i in self.pages}

    def _read_to_save(
        self, record: ExpertRecord, whole_dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        try:
            return self.files.read(record.id, whole_dtype)
        except RepositoryError as error:
            raise ExpertError(f"The expert {record.name!r} cannot be saved: {error}") from error

    def _read(self, record: ExpertRecord) -> dict[str, Delta]:
        """Return an expert's deltas in their places, by the index of their tensor."""
        tensors, deltas = self.files.read(record.id, self.dtype), {}
        file = EXPERT_SHARD.format(record.id)
        for index, spec in enumerate(record.deltas):
            if spec is None:
                continue
            blank, name, stored = self.blanks[index, spec], self.config.tensor_names[index], {}
            for field, (shape, dtype) in blank.layout().items():
                tensor = tensors.pop(f"{index}.{field}", None)
                if tensor is None or tensor.shape != shape:
                    raise RepositoryError(f"{file} lacks the delta {spec!r} for {name}.")
                stored[field] = tensor.to(self.dtype if isinstance(blank, Whole) else dtype)
            delta = type(blank)(blank.shape, blank.size, blank.dtype, **stored)
            # After the first time, the file's hash shows that the values are the same.
            if record.id not in self.checked_ids and (fault := delta.damage()):
                raise RepositoryError(f"{file} has a damaged delta for {name}: {fault}.")
            if self.is_bounded and lies_by_component(delta, self.devices[index]):
                components = delta.left.T.clone(memory_format=torch.contiguous_format)
                delta.left = delta.left.view(components.shape).copy_(components).T
            stays = self.on_host or self.devices[index].type == "cpu"
            deltas[str(index)] = delta if stays else delta.copy_to(self.devices[index])
        if tensors:
            raise RepositoryError(f"{file} holds {min(tensors)}, which is not part of this model.")
        self.checked_ids.add(record.id)
        return deltas
