"""The state of one call: which rows follow which experts, and how each module applies that.

It lives in a context variable and never touches the shared weights, so threads cannot meet.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .configuration_mediator import MediatorConfig
from .deltas import Delta, LowRankProduct, Product, Whole
from .errors import RouteError
from .experts import Experts, Mix, blended

# Changes the output in place: (output, input, centre's weight), with one token a row.
Term = Callable[[Tensor, Tensor, Tensor], Any]


class Gate:
    """One expert's weight in `every` row of a batch, and its `own` weights in the `rows` it has."""

    def __init__(self, weights: list[float], device: torch.device) -> None:
        self.first, self.same = weights[0], len(set(weights)) == 1
        self.every = torch.tensor(weights, device=device)[:, None]
        self.rows = self.every[:, 0].nonzero()[:, 0]
        self.own = self.every[self.rows]


class LinearPlan(NamedTuple):
    """A weight and a bias to use in place of the centre's, and the terms to add after."""

    weight: Tensor | None
    bias: Tensor | None
    terms: list[Term]


def expert_term(product: Product, gate: Gate) -> Term:
    """Runs one expert's product on the rows that use it."""
    if gate.same:
        return lambda y, x, centre: y.add_(product(x, centre), alpha=gate.first)
    batch, rows = len(gate.every), gate.rows

    def add(y: Tensor, x: Tensor, centre: Tensor) -> None:
        own = x.reshape(batch, -1).index_select(0, rows).view(-1, x.shape[1])
        change = product(own, centre).reshape(len(rows), -1) * gate.own
        y.view(batch, -1).index_add_(0, rows, change.to(y.dtype))

    return add


def fused_term(products: Sequence[tuple[LowRankProduct, Gate]]) -> Term:
    """Joined factors serve any mix of routes, with each row's gates between the two products."""
    down, up = products[0][0].down.T, products[0][0].up.T
    if len(products) > 1:
        down = torch.cat([product.down for product, _ in products]).T
        up = torch.cat([product.up for product, _ in products], dim=1).T
    gates = torch.cat([gate.every.expand(-1, len(own.down)) for own, gate in products], dim=1)
    gates = gates[:, None].to(down.dtype)

    def add(y: Tensor, x: Tensor, centre: Tensor) -> None:
        inner = x.to(down.dtype).mm(down)
        inner.view(len(gates), -1, len(up)).mul_(gates)
        if y.dtype == up.dtype:
            y.addmm_(inner, up)
        else:
            y.add_(inner.mm(up))

    return add


def bias_term(shifts: Tensor) -> Term:
    return lambda y, x, centre: y.view(len(shifts), -1, y.shape[-1]).add_(shifts[:, None])


def weight_terms(products: Sequence[tuple[Product, Gate]], x: Tensor) -> list[Term]:
    # Autocast leaves operations in place alone, and their dtypes would then not match.
    fusing = not torch.is_autocast_enabled(x.device.type)
    low_rank, terms = [], []
    for product, gate in products:
        if fusing and isinstance(product, LowRankProduct):
            low_rank.append((product, gate))
        else:
            terms.append(expert_term(product, gate))
    return [*terms, fused_term(low_rank)] if low_rank else terms


ACTIVE: ContextVar["RouteContext | None"] = ContextVar("mediator_route", default=None)


@contextmanager
def routed_by(context: "RouteContext | None") -> Iterator[None]:
    token = ACTIVE.set(context)
    try:
        yield
    finally:
        ACTIVE.reset(token)


class RouteContext:
    """One call's route, and what has been prepared for it so far, by module."""

    def __init__(
        self,
        config: MediatorConfig,
        experts: Experts,
        weights: Tensor,
        dtype: torch.dtype,
        generating: bool,
    ) -> None:
        self.config, self.experts, self.generating = config, experts, generating
        self.mixes: list[Mix] = [
            tuple((expert, weight) for expert, weight in enumerate(row) if weight)
            for row in weights.tolist()
        ]
        self.uniform = len(set(self.mixes)) == 1
        self.chosen = sorted({expert for mix in self.mixes for expert, _ in mix})
        self.cached_products = experts.cached_products(self.chosen, dtype)
        # A blend rarely comes twice, so folding it would only push out a route that does.
        self.folding = bool(config.fold_cache) and self.uniform and len(self.chosen) == 1
        self.folds = (
            experts.cached_weights(self.chosen[0], config.fold_cache) if self.folding else {}
        )
        self.batch, self.decoding = 0, False
        self.row_mixes = self.mixes
        self.plans: dict[nn.Module, Any] = {}
        self.stacked: dict[nn.Module, dict[str, Tensor] | None] = {}
        self.gates: dict[tuple[int, torch.device], Gate] = {}

    def begin(self, batch: int, tokens: int) -> None:
        """Note the shape of the next forward pass. Beams repeat each prompt's route."""
        if (batch, tokens == 1) == (self.batch, self.decoding):
            return
        if batch % len(self.mixes) and not self.uniform:
            raise RouteError(f"The route has {len(self.mixes)} rows, but the batch has {batch}.")
        self.row_mixes = [self.mixes[row * len(self.mixes) // batch] for row in range(batch)]
        if batch != self.batch or not self.generating:
            self.plans, self.gates = {}, {}
        self.batch, self.decoding, self.stacked = batch, tokens == 1, {}

    def gate(self, expert: int, device: torch.device) -> Gate:
        if (expert, device) not in self.gates:
            weights = [dict(mix).get(expert, 0.0) for mix in self.row_mixes]
            self.gates[expert, device] = Gate(weights, device)
        return self.gates[expert, device]

    def deltas(self, tensor: str) -> list[tuple[int, Delta]]:
        """The chosen experts that change this tensor, and how."""
        found = ((expert, self.experts.delta(expert, tensor)) for expert in self.chosen)
        return [(expert, delta) for expert, delta in found if delta is not None]

    def replacement(self, tensor: str, centre: Tensor, mix: Mix) -> Tensor:
        if not self.folding:
            return blended(centre, self.experts.parts(mix, tensor))
        if tensor not in self.folds:
            self.folds[tensor] = blended(centre.detach(), self.experts.parts(mix, tensor))
        return self.folds[tensor].to(centre.device)

    def replaces(self, tensor: str) -> bool:
        """Whether one full weight, already at hand or worth keeping, serves the whole batch."""
        if not self.uniform or len(self.chosen) > 1:
            return False
        return self.folding or isinstance(self.experts.delta(self.chosen[0], tensor), Whole)

    def plan_linear(self, module: Any, x: Tensor) -> LinearPlan:
        weight, bias, products = None, None, []
        if (tensor := module.routed.get("weight")) is not None:
            if self.replaces(tensor):
                weight = self.replacement(tensor, module.weight, self.mixes[0])
            else:
                products = [
                    (self.product(expert, delta, module.transposed, x), self.gate(expert, x.device))
                    for expert, delta in self.deltas(tensor)
                ]
        terms = weight_terms(products, x)
        if (tensor := module.routed.get("bias")) is not None:
            biases = {mix: self.replacement(tensor, module.bias, mix) for mix in set(self.mixes)}
            if self.uniform:
                bias = biases[self.mixes[0]]
            else:
                shifts = torch.stack([biases[mix] for mix in self.row_mixes]).float() - module.bias
                terms.append(bias_term(shifts))
        self.plans[module] = LinearPlan(weight, bias, terms)
        return self.plans[module]

    def product(self, expert: int, delta: Delta, transposed: bool, x: Tensor) -> Product:
        # Neither the batch nor a prompt's padding picks the path, so a row equals its solo run.
        may_round = self.generating or self.decoding
        if not self.config.fast_kernels or not (may_round or delta.decodes_exactly):
            return delta.product(transposed, x)
        cached, key = self.cached_products[expert], (delta, transposed, x.device, x.dtype)
        if key not in cached:
            if (prepared := delta.decoding_product(transposed, x)) is None:
                return delta.product(transposed, x)
            cached[key], nbytes = prepared
            cached.cost += nbytes
        return cached[key]

    def embed(self, tensor: str, centre: Tensor, ids: Tensor) -> Tensor:
        if self.replaces(tensor):
            return self.replacement(tensor, centre, self.mixes[0])[ids]
        # Position ids may come as one row for the whole batch.
        shared = self.uniform or (ids.ndim > 1 and len(ids) == self.batch)
        ids = ids if shared else ids.expand(self.batch, -1)
        vectors = centre[ids].float()
        for expert, delta in self.deltas(tensor):
            if self.uniform:
                vectors.add_(delta.lookup(ids, centre), alpha=dict(self.mixes[0])[expert])
            else:
                gate = self.gate(expert, vectors.device)
                change = delta.lookup(ids[gate.rows], centre) * gate.own[..., None]
                vectors.index_add_(0, gate.rows, change)
        return vectors.to(centre.dtype)

    def variants(self, module: Any) -> list[tuple[list[int], dict[str, Tensor]]]:
        """Groups of rows that need the same parameters in this module, with those parameters."""
        if module in self.plans:
            return self.plans[module]
        present = {expert for tensor in module.routed.values() for expert, _ in self.deltas(tensor)}
        groups: dict[Mix, list[int]] = {}
        for row, mix in enumerate(self.row_mixes):
            groups.setdefault(tuple(part for part in mix if part[0] in present), []).append(row)
        variants = [
            (rows, {name: self.replacement(tensor, getattr(module, name), mix)
                    for name, tensor in module.routed.items() if mix})
            for mix, rows in groups.items()
        ]  # fmt: skip
        # Several copies of a large tensor are rebuilt at each step rather than held.
        if len(groups) == 1 or all(getattr(module, name).ndim < 2 for name in module.routed):
            self.plans[module] = variants
        return variants

    def hide_unknown_tokens(self, logits: Tensor) -> None:
        """A row never predicts a token that its leading expert did not have."""
        for row, mix in enumerate(self.row_mixes):
            leader, _ = max(mix, key=lambda part: part[1])
            for start, stop in self.config.unknown_tokens[leader]:
                logits[row, ..., start:stop] = torch.finfo(logits.dtype).min
