"""Follow the routes of each step. vLLM's runner calls this as it would its own LoRA manager."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mediator_hf.exporting.vllm_manifest import VllmManifest
from mediator_hf.runtime.errors import OptionError

from ..tickets import NAME_PREFIX, Ticket
from .parts import VectorTable
from .resident import ResidentExperts
from .sites import Site
from .step import CENTRE, Step


class WrittenRoute(NamedTuple):
    """A route's `row` in the step's tables, and its `ticket`."""

    row: int
    ticket: Ticket


class RouteManager:
    """Installs the `sites`, for steps of up to so many `routes` and `tokens`.

    vLLM's scheduler keeps a step within those routes, so their experts always have slots.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        manifest: VllmManifest,
        routes: int,
        tokens: int,
        like: Tensor,
        padded_tokens: Callable[[], int | None],
    ) -> None:
        self.capacity, self.rows = manifest.capacity, routes
        self.step = Step(routes, tokens, self.capacity, like.device, padded_tokens)
        self.vectors = VectorTable([v for site in sites for v in site.vectors], routes, like.device)
        matrices = [matrix for site in sites for matrix in site.matrices]
        slots = routes * self.capacity.max_route_experts
        self.experts = ResidentExperts(matrices, self.vectors, manifest, slots, like)
        # These are by their tickets' text, and the one that was used longest ago is first.
        self.written: OrderedDict[str, WrittenRoute] = OrderedDict()
        self.active: set[str] = set()
        for site in sites:
            site.install(self.step)

    def set_active_adapters(self, requests: Collection[Any], mapping: Any) -> None:
        """Start a step, whose `mapping` has the id of each token's request, or 0 for none."""
        tickets = {
            r.lora_int_id: r.lora_path for r in requests if r.lora_name.startswith(NAME_PREFIX)
        }
        if (active := {*tickets.values()}) != self.active:
            self._activate(active)
        rows = {request.lora_int_id: CENTRE for request in requests} | {0: CENTRE}
        rows |= {number: self.written[text].row for number, text in tickets.items()}
        self.step.begin(
            [rows[number] for number in mapping.index_mapping],
            [rows[number] for number in mapping.prompt_mapping],
        )

    def _activate(self, active: set[str]) -> None:
        tickets = {
            text: self.written[text].ticket if text in self.written else Ticket.parse(text)
            for text in sorted(active)
        }
        folders = {expert: ticket.folder for ticket in tickets.values() for expert in ticket.terms}
        dropped = self.experts.hold(folders)
        for text, route in [*self.written.items()]:
            if text in active:
                self.written.move_to_end(text)
            elif not dropped.isdisjoint(route.ticket.terms):
                del self.written[text]
        for text, ticket in tickets.items():
            if text not in self.written:
                self.written[text] = WrittenRoute(row := self._free_row(), ticket)
                self._write(row, ticket.terms)
        self.active = active

    def _free_row(self) -> int:
        if len(self.written) == self.rows:
            return self.written.popitem(last=False)[1].row
        return min({*range(self.rows)} - {route.row for route in self.written.values()})

    def _write(self, row: int, terms: Mapping[str, list[float]]) -> None:
        experts = [self.experts.held[expert_id] for expert_id in terms]
        columns = [torch.tensor(values, dtype=torch.float32) for values in terms.values()]
        coefficients = torch.stack([column.expand(self.capacity.layers) for column in columns], 1)
        self.step.write(row, [expert.slot for expert in experts], coefficients)
        self.vectors.write(row, [expert.vectors for expert in experts], coefficients)

    # The runner also calls these, to warm up with adapters of its own and to offer them to users.

    def add_adapter(self, request: Any) -> bool:
        raise OptionError("This vLLM runs a merge, and takes no LoRA adapters beside it.")

    def add_dummy_lora(self, request: Any, rank: int) -> bool:
        return True

    def dummy_lora_cache(self) -> AbstractContextManager[None]:
        return nullcontext()

    def get_dummy_lora_warmup_rank(self, default_rank: int) -> int:
        return default_rank

    def list_adapters(self) -> set[int]:
        return set()

    def remove_all_adapters(self) -> None:
        """Keep the experts. vLLM calls this after every idle step under data parallelism."""

    def supports_tower_connector_lora(self) -> bool:
        return False
