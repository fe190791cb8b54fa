"""The state of one call: which tokens follow which experts, and what has been prepared for that.

It lives in a context variable and never touches the shared weights, so threads cannot meet.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .configuration_mediator import MediatorConfig
from .deltas import Delta, Whole
from .errors import RouteError
from .experts import Experts, Mix, blended
from .routes import Route, vocabulary_experts


class Gate:
    """One expert's weight in `every` unit, and its `own` weights in the `units` that it has."""

    def __init__(self, weights: Tensor, device: torch.device) -> None:
        self.first, self.same = float(weights[0]), bool((weights == weights[0]).all())
        units = weights.nonzero()[:, 0]
        self.every, self.units = weights[:, None].to(device), units.to(device)
        self.own = weights[units, None].to(device)


class Layout:
    """Cuts a module's input into equal units, of which number u follows `mixes[index[u]]`.

    A unit is the whole batch if that has one route, else a row, or a token of packed rows.
    """

    def __init__(self, mixes: list[Mix], index: Tensor, experts: int) -> None:
        self.mixes, self.uniform = mixes, len(mixes) == 1
        self.index = index.new_zeros(1) if self.uniform else index
        self.chosen = sorted({expert for mix in mixes for expert, _ in mix})
        rows = [[own.get(expert, 0.0) for expert in range(experts)] for own in map(dict, mixes)]
        # [units, experts]
        self.weights = torch.tensor(rows, dtype=torch.float32, device="cpu")[self.index]
        self.gates: dict[tuple[int, torch.device], Gate] = {}

    def __len__(self) -> int:
        return len(self.index)

    def gate(self, expert: int, device: torch.device) -> Gate:
        if (expert, device) not in self.gates:
            self.gates[expert, device] = Gate(self.weights[:, expert], device)
        return self.gates[expert, device]

    def by_unit(self, by_mix: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(by_mix))[self.index]

    @functools.cached_property
    def units_by_mix(self) -> list[Tensor]:
        return [(self.index == number).nonzero()[:, 0] for number in range(len(self.mixes))]


ACTIVE: ContextVar["RouteContext | None"] = ContextVar("mediator_route", default=None)


@contextmanager
def routed_by(context: "RouteContext | None") -> Iterator[None]:
    token = ACTIVE.set(context)
    try:
        yield
    finally:
        ACTIVE.reset(token)


class RouteContext:
    """One call's routes, and the `plans` by which each module applies them.

    A plan of an `offloaded` model may hold no copy of a weight, or memory would have no bound.
    """

    def __init__(
        self,
        config: MediatorConfig,
        experts: Experts,
        route: Route,
        dtype: torch.dtype,
        generating: bool,
        offloaded: bool = False,
    ) -> None:
        self.config, self.experts, self.dtype = config, experts, dtype
        self.generating, self.offloaded = generating, offloaded
        self.routes: Any = None
        self.vectors: dict[Mix, dict[str, Tensor]] = {}
        self.reached: set[nn.Module] = set()
        self.set_routes(route)

    def set_routes(self, route: Route, lengths: Sequence[int] | None = None) -> None:
        """One row of `route` for each row of the batch, or else for each of the sequences that
        are packed into its rows, whose `lengths` count their tokens in the next pass."""
        routes = route.weights.tolist(), lengths and list(lengths)
        self.route = route
        if routes == self.routes:
            return
        self.routes, self.lengths = routes, routes[1]
        numbers: dict[Mix, int] = {}
        mixes = (tuple(part for part in enumerate(row) if part[1]) for row in routes[0])
        sequences = [numbers.setdefault(mix, len(numbers)) for mix in mixes]
        self.mixes, self.sequences = list(numbers), torch.tensor(sequences, device="cpu")
        self.uniform = len(self.mixes) == 1
        self.chosen = sorted({expert for mix in self.mixes for expert, _ in mix})
        self.cached_products = self.experts.cached_products(self.chosen, self.dtype)
        # A blend rarely comes twice, so folding it would only push out a route that does.
        limit = self.config.fold_cache
        self.folding = bool(limit) and self.uniform and len(self.chosen) == 1
        self.folds = self.experts.cached_weights(self.chosen[0], limit) if self.folding else {}
        self.vectors = {mix: self.vectors.get(mix, {}) for mix in self.mixes}
        self.seen: Any = None
        self.lent: dict[tuple[nn.Module, str], Any] = {}
        changed = (self.deltas(tensor) for tensor in self.experts.irregular)
        needs_passes = not self.uniform and any(changed)
        self.passes = [self._alone(mix) for mix in self.mixes] if needs_passes else []

    def _alone(self, mix: Mix) -> "RouteContext":
        row = self.sequences.tolist().index(self.mixes.index(mix))
        parts = self.config, self.experts, self.route.select([row]), self.dtype
        context = RouteContext(*parts, self.generating, self.offloaded)
        context.reached = self.reached
        return context

    def without_plans(self) -> "RouteContext":
        """Return a copy for the same pass, in which nothing has been derived from a weight yet."""
        context = copy.copy(self)
        context.plans, context.lent, context.vectors = {}, {}, {mix: {} for mix in self.mixes}
        return context

    @property
    def packed(self) -> bool:
        return bool(self.lengths) and not self.uniform

    @torch.compiler.disable
    def begin(self, batch: int, tokens: int, kept: int | Tensor | None = None) -> None:
        """Note the shape of the next forward pass, and the positions that its head will see."""
        self.shape, self.decoding = (batch, tokens), tokens == 1
        positions = kept.tolist() if self.packed and isinstance(kept, Tensor) else kept
        seen = (batch, tokens, positions) if self.packed else (batch, self.generating or tokens)
        if seen == self.seen:
            return
        self.seen, count = seen, len(self.config.expert_names)
        self.plans: dict[nn.Module, Any] = {}
        self.layout = self.head_layout = Layout(self.mixes, self._units(batch, tokens), count)
        if self.packed and (isinstance(positions, list) or positions):
            columns = positions if isinstance(positions, list) else slice(-positions, None)
            index = self.layout.index.view(batch, tokens)[:, columns].flatten()
            self.head_layout = Layout(self.mixes if len(index) else self.mixes[:1], index, count)

    def _units(self, batch: int, tokens: int) -> Tensor:
        if self.uniform:
            return self.sequences
        if self.lengths:
            if sum(self.lengths) != batch * tokens:
                total = sum(self.lengths)
                raise RouteError(f"The routes cover {total} tokens, not {batch * tokens}.")
            return self.sequences.repeat_interleave(self.sequences.new_tensor(self.lengths))
        return self.row_routes(batch)

    def row_routes(self, batch: int) -> Tensor:
        """For each row, the index of its mix."""
        if batch % len(self.sequences):
            rows = len(self.sequences)
            raise RouteError(f"The route has {rows} rows, but the batch has {batch}.")
        # Beams repeat each prompt's route.
        return self.sequences.repeat_interleave(batch // len(self.sequences))

    def layout_of(self, module: Any) -> Layout:
        return self.head_layout if module.is_head else self.layout

    def keep_plan(self, module: nn.Module, plan: Any) -> None:
        self.reached.add(module)
        if not self.offloaded:
            self.plans[module] = plan

    def deltas(self, tensor: str) -> list[tuple[int, Delta]]:
        """The chosen experts that change this tensor, and how."""
        found = ((expert, self.experts.delta(expert, tensor)) for expert in self.chosen)
        return [(expert, delta) for expert, delta in found if delta is not None]

    def replaces(self, tensor: str, foldable: bool = True) -> bool:
        """Whether one full weight, already at hand or worth keeping, serves the whole batch."""
        if not self.uniform or len(self.chosen) > 1:
            return False
        delta = self.experts.delta(self.chosen[0], tensor)
        return isinstance(delta, Whole) or (delta is not None and self.folding and foldable)

    def replacement(self, tensor: str, centre: Tensor, mix: Mix) -> Tensor:
        if not self.folding and centre.ndim > 1:
            return blended(centre, self.experts.parts(mix, tensor))
        kept = self.folds if self.folding else self.vectors[mix]
        if tensor not in kept:
            source = centre.detach() if self.folding else centre
            kept[tensor] = blended(source, self.experts.parts(mix, tensor))
        return kept[tensor].to(centre.device)

    @torch.compiler.disable
    def embed(self, module: Any, ids: Tensor) -> Tensor:
        tensor, centre = module.routed["weight"], module._parameters["weight"]
        self.reached.add(module)
        if not (deltas := self.deltas(tensor)):
            return centre[ids]
        if self.replaces(tensor):
            return self.replacement(tensor, centre, self.mixes[0])[ids]
        layout = self.layout
        # Position ids may come as one row for the whole batch.
        if not layout.uniform and (ids.ndim == 1 or len(ids) != self.shape[0]):
            ids = ids.expand(self.shape[0], -1)
        by_unit = ids.reshape(len(layout), -1)
        vectors = centre[by_unit].float()
        for expert, delta in deltas:
            gate = layout.gate(expert, vectors.device)
            if gate.same:
                vectors.add_(delta.lookup(by_unit, centre), alpha=gate.first)
            else:
                change = delta.lookup(by_unit[gate.units], centre) * gate.own[..., None]
                vectors.index_add_(0, gate.units, change)
        return vectors.to(centre.dtype).view(*ids.shape, -1)

    def hide_unknown_tokens(self, logits: Tensor) -> None:
        """A sequence never predicts a token that its leading expert did not have."""
        layout = self.head_layout
        by_unit = logits.view(
            len(layout), logits.shape[:-1].numel() // len(layout), logits.shape[-1]
        )
        leaders = vocabulary_experts(self.route, self.config)
        for number, units in enumerate(layout.units_by_mix):
            leader = leaders[self.sequences.tolist().index(number)]
            for start, stop in self.config.unknown_tokens[leader]:
                by_unit[units, :, start:stop] = torch.finfo(logits.dtype).min
