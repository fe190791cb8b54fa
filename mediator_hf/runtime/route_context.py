"""Hold the state of one call: which tokens follow which route, and what is prepared for that.

The state lives in a context variable and never touches the shared weights, so threads cannot meet.
"""

import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.utils import logging

from .deltas import Delta, Part, Revision
from .errors import RouteError
from .products import installed_kernels
from .routes import Route, vocabulary_experts

# Beside those in use, the products of recent experts may take this share of the centre's memory.
PRODUCT_CACHE_SHARE = 0.2
# With more caches than this, the empty ones are dropped.
MANY_CACHES = 64
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a small tensor from the host to `device`, without waiting for the work queued there."""
    # mps would read the tensor later, when it may be gone. cuda sets it aside at once.
    return tensor.to(device, non_blocking=device.type != "mps")


class DeltaCache:
    """Holds what is derived from deltas. An item goes when its delta changes or is dropped."""

    def __init__(self) -> None:
        self.items: WeakKeyDictionary[Revision, dict[Hashable, Any]] = WeakKeyDictionary()
        self.nbytes = 0

    def get(self, delta: Delta, key: Hashable, build: Callable[[], Any]) -> Any:
        items = self.items.setdefault(delta.revision, {})
        if key not in items:
            # A later call may need gradients, which a tensor from inference mode cannot serve.
            with torch.inference_mode(False), torch.no_grad():
                items[key] = build()
            self.nbytes += getattr(items[key], "nbytes", 0)
        return items[key]

    def drop(self, delta: Delta, is_stale: Callable[[Any], bool]) -> None:
        """Drop those of a delta's items whose keys are stale."""
        items = self.items.get(delta.revision, {})
        for key in filter(is_stale, list(items)):
            self.nbytes -= getattr(items.pop(key, None), "nbytes", 0)


class RecentCaches(OrderedDict[Hashable, DeltaCache]):
    """Holds a cache for each of the keys that were used last."""

    lock = threading.Lock()

    def take(self, keys: Sequence[Hashable], is_full: Callable[..., bool]) -> dict[Any, DeltaCache]:
        """Return the caches of `keys`, and drop the oldest others while `is_full(the others)`."""
        with self.lock:
            if len(self) > MANY_CACHES:
                for key in [key for key, cache in self.items() if not cache.items]:
                    del self[key]
            for key in keys:
                self.setdefault(key, DeltaCache())
                self.move_to_end(key)
            while (others := [*self.values()][: len(self) - len(keys)]) and is_full(others):
                self.popitem(last=False)
            return {key: self[key] for key in keys}


class Caches:
    """Holds what one model's calls share.

    Attributes:
        products: The products of recently used deltas, by expert.
        folds: The weights that the kernels have folded, by route.
        views: What needs little memory, such as slices of a stack and the kernels' pointers.
    """

    def __init__(self, centre_size: int) -> None:
        self.products, self.folds, self.views = RecentCaches(), RecentCaches(), DeltaCache()
        self.centre_size = centre_size

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Make a copy of the model start with empty caches."""
        return Caches, (self.centre_size,)


class Blend:
    """One distinct route of a batch.

    Attributes:
        row: A row of the call's `Route` that has it.
        coefficients: For each expert that it uses, that expert's coefficient in each layer. They
            are a tensor if gradients are to reach them.
        unknown_tokens: The ranges of token ids that it may not predict.
        vectors: The small parameters that have been blended for it, by tensor.
    """

    def __init__(self, row: int, coefficients: dict[int, Any], unknown_tokens: Any) -> None:
        self.row, self.coefficients, self.unknown_tokens = row, coefficients, unknown_tokens
        self.vectors: dict[str, Tensor] = {}

    def in_layer(self, layer: int) -> dict[int, float | Tensor]:
        """Return the coefficients in one layer by expert, without those that are a plain 0."""
        found = {e: values[layer % len(values)] for e, values in self.coefficients.items()}
        return {e: value for e, value in found.items() if isinstance(value, Tensor) or value}


class ExpertWeights(NamedTuple):
    """One expert's `coefficients` [segments, 1] in one layer.

    If they are all one number that needs no gradient, that number is `shared`. If some segments do
    not use the expert, `users` lists those that do, and `used` has their coefficients.
    """

    coefficients: Tensor
    shared: float | None = None
    users: Tensor | None = None
    used: Tensor | None = None


class BatchLayout:
    """Cuts a module's input into equal segments, of which number s follows `blends[index[s]]`.

    A segment is the whole batch if that has one route. Otherwise it is a row, or a token if
    sequences are packed into the rows.
    """

    def __init__(self, blends: list[Blend], index: Tensor | None = None) -> None:
        self.blends, self.uniform = blends, len(blends) == 1
        whole_batch = torch.zeros(1, dtype=torch.long, device="cpu")
        self.index = whole_batch if self.uniform or index is None else index
        self.by_layer = any(len(row) > 1 for b in blends for row in b.coefficients.values())
        self.known: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.index)

    def once(self, compute: Callable[[], Any], layer: int, *key: Hashable) -> Any:
        """Return what `compute` first returned for this key, in a layer with these routes."""
        key = (layer if self.by_layer else 0, *key)
        if key not in self.known:
            self.known[key] = compute()
        return self.known[key]

    def experts(self, layer: int) -> list[int]:
        """Return the experts that any segment uses in a layer."""

        def compute() -> list[int]:
            present = (self.blends[number] for number in set(self.index.tolist()))
            return sorted({expert for blend in present for expert in blend.in_layer(layer)})

        return self.once(compute, layer)

    def coefficients(self, layer: int, experts: Sequence[int]) -> Tensor:
        """Return some experts' coefficients in a layer, as float32 [segments, experts]."""

        def compute() -> Tensor:
            rows = (blend.in_layer(layer) for blend in self.blends)
            values: list[Any] = [row.get(expert, 0.0) for row in rows for expert in experts]
            if isinstance(values[0], Tensor):
                table = torch.stack(values)
            else:
                table = torch.tensor(values, dtype=torch.float32, device="cpu")
            return table.view(len(self.blends), -1)[self.index]

        return self.once(compute, layer, tuple(experts))

    def weights(self, layer: int, expert: int, device: torch.device) -> ExpertWeights:
        def compute() -> ExpertWeights:
            column = self.coefficients(layer, [expert])
            if column.requires_grad:
                return ExpertWeights(column.to(device))
            weights = ExpertWeights(upload(column, device))
            if (column == column[0]).all():
                return weights._replace(shared=float(column[0]))
            if len(users := column.nonzero()[:, 0]) == len(column):
                return weights
            return weights._replace(users=upload(users, device), used=upload(column[users], device))

        return self.once(compute, layer, expert, device)

    def index_on(self, device: torch.device) -> Tensor:
        """Return the one copy of `index` that every module on a device reads."""
        return self.once(lambda: upload(self.index, device), 0, "index", device)

    def by_segment(self, by_blend: Tensor) -> Tensor:
        """Turn a tensor [blends, ...] into one of [segments, ...]."""
        return by_blend if self.uniform else by_blend[self.index_on(by_blend.device)]

    def unknown_tokens(self, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the ids below `size` that any blend hides, and which hides each: [blends, ids]."""

        def compute() -> tuple[Tensor, Tensor]:
            hidden = torch.zeros(len(self.blends), size, dtype=torch.bool, device="cpu")
            for row, blend in zip(hidden, self.blends, strict=True):
                for start, stop in blend.unknown_tokens:
                    row[start:stop] = True
            ids = hidden.any(0).nonzero()[:, 0]
            return upload(ids, device), upload(hidden[:, ids], device)

        return self.once(compute, 0, "unknown", device)

    @functools.cached_property
    def segments_by_blend(self) -> list[Tensor]:
        return [(self.index == number).nonzero()[:, 0] for number in range(len(self.blends))]


ACTIVE: ContextVar["RouteContext | None"] = ContextVar("mediator_route", default=None)


@contextmanager
def routed_by(context: "RouteContext | None") -> Iterator[None]:
    """Make the backbone follow `context` in this thread, or run as the plain centre if None."""
    token = ACTIVE.set(context)
    try:
        yield
    finally:
        ACTIVE.reset(token)


class RouteContext:
    """Holds one call's routes, and the `plans` by which each module applies them.

    A plan is a module's forward on these routes. It is made on first use and serves every later
    token. An `offloaded` model keeps none, since a plan holds on to its weights. The kernels keep
    in `banks` what depends only on the `chosen` experts, and so outlasts the plans.
    """

    # A server sets this, since its requests claim their experts before any thread runs them.
    is_claimed = False

    def __init__(
        self,
        model: Any,
        route: Route,
        generating: bool,
        offloaded: bool,
        lengths: Sequence[int] | None = None,
    ) -> None:
        self.model, self.config, self.experts = model, model.config, model.experts
        self.generating, self.offloaded = generating, offloaded
        if "delta_caches" not in vars(model):
            model.delta_caches = Caches(model.backbone.num_parameters())
        self.caches, self.kernels = model.delta_caches, installed_kernels()
        self.product_bytes = PRODUCT_CACHE_SHARE * self.caches.centre_size * model.dtype.itemsize
        if self.config.fold_cache and self.kernels is None:
            logging.get_logger("transformers").warning_once(
                "fold_cache does nothing without the kernels of the mediator-hf package."
            )
        self.reached: set[nn.Module] = set()
        self.blends: dict[Hashable, Blend] = {}
        self.state: Any = None
        self.chosen: list[int] = []
        self.banks: dict[Hashable, Any] = {}
        self.passes: list[RouteContext] | None = None
        self.set_routes(route, lengths)

    def set_routes(
        self, route: Route, lengths: Sequence[int] | None = None, kept: list[int] | None = None
    ) -> None:
        """Follow `route`, which has a row for each row of the batch, or one for all of them.

        With `lengths`, it has a row for each of the sequences that are packed into the batch, and
        `lengths` counts their tokens in the next pass. If that pass has a tensor `logits_to_keep`,
        giving its values as `kept` saves reading them back from the device.
        """
        self.kept_positions = kept
        wants_gradient = route.coefficients.requires_grad and torch.is_grad_enabled()
        self.route, self.learning = route, wants_gradient and not self.generating
        rows = [*self._row_blends(route)]
        self.lengths = None if lengths is None else list(lengths)
        state = [key for key, _ in rows], self.lengths
        if state == self.state:
            return
        self.state = state
        earlier, self.blends = self.blends, {}
        for key, blend in rows:
            if key not in self.blends:
                self.blends[key] = blend
                blend.vectors = earlier.get(key, blend).vectors
        numbers = {key: number for number, key in enumerate(self.blends)}
        self.sequence_blends = torch.tensor([numbers[key] for key, _ in rows], device="cpu")
        self.uniform = len(self.blends) == 1
        self.packed = bool(self.lengths) and not self.uniform
        chosen = sorted({expert for _, blend in rows for expert in blend.coefficients})
        self.drop_plans(keep_banks=chosen == self.chosen)
        self.chosen = chosen
        self.has_unknown_tokens = any(blend.unknown_tokens for _, blend in rows)
        self.products = self.caches.products.take(
            self.chosen, lambda others: sum(cache.nbytes for cache in others) > self.product_bytes
        )

    def drop_plans(self, keep_banks: bool = False) -> None:
        """Forget all that refers to a delta. The next pass plans again."""
        for one_route in self.passes or ():
            one_route.drop_plans()
        self.planned_for: Any = None
        self.plans: dict[Hashable, Any] = {}
        self.banks, self.passes = self.banks if keep_banks else {}, None

    def _row_blends(self, route: Route) -> Iterator[tuple[Hashable, Blend]]:
        """Yield each row's blend, after a key that is equal for rows that can share one."""
        table = route.coefficients.to("cpu", torch.float32)
        # The shape becomes [rows, experts, layers], with one layer that stands for all if need be.
        table = table[..., None] if table.ndim == 2 else table.transpose(1, 2)
        leads = vocabulary_experts(route, self.config)
        unknown = [tuple(map(tuple, self.config.experts[lead].unknown_tokens)) for lead in leads]
        if self.learning:
            # Equal rows have different gradients, and a coefficient of 0 has a gradient too.
            for row, values in enumerate(table):
                given = {expert: values[expert] for expert in route.given or range(len(values))}
                yield object(), Blend(row, given, unknown[row])
            return
        experts = table.any(2).any(0).nonzero()[:, 0]
        for row, values in enumerate(table[:, experts].tolist()):
            pairs = zip(experts.tolist(), map(tuple, values), strict=True)
            used = tuple((expert, by_layer) for expert, by_layer in pairs if any(by_layer))
            yield (used, unknown[row]), Blend(row, dict(used), unknown[row])

    def on_route(self, route: Route, lengths: Sequence[int] | None = None) -> "RouteContext":
        """Return a context for the same call, in which nothing has been planned yet."""
        context = RouteContext(self.model, route, self.generating, self.offloaded, lengths)
        context.reached = self.reached
        return context

    @torch.compiler.disable
    def begin(self, batch: int, tokens: int, kept: int | Tensor | None = None) -> None:
        """Note the shape of the next forward pass, and the positions that its head will see."""
        self.batch, self.tokens, self.kept = batch, tokens, kept
        positions: Any = kept
        if self.packed and isinstance(kept, Tensor):
            positions = self.kept_positions or kept.tolist()
        shape = (batch, tokens, positions) if self.packed else (batch, self.generating or tokens)
        if shape == self.planned_for:
            return
        self.planned_for, self.plans, blends = shape, {}, list(self.blends.values())
        self.layout = self.head_layout = BatchLayout(blends, self._segment_blends(batch, tokens))
        if self.packed and (isinstance(positions, list) or positions):
            columns = positions if isinstance(positions, list) else slice(-positions, None)
            index = self.layout.index.view(batch, tokens)[:, columns].flatten()
            self.head_layout = BatchLayout(blends if len(index) else blends[:1], index)

    def _segment_blends(self, batch: int, tokens: int) -> Tensor | None:
        if self.uniform:
            return None
        if not self.lengths:
            return self.blends_of_rows(batch)
        if (total := sum(self.lengths)) != batch * tokens:
            raise RouteError(f"The routes cover {total} tokens, not {batch * tokens}.")
        return self.sequence_blends.repeat_interleave(torch.tensor(self.lengths, device="cpu"))

    def blends_of_rows(self, batch: int) -> Tensor:
        """Return the number of each row's blend, shaped [batch]. Beams repeat their prompt's."""
        rows = len(self.sequence_blends)
        if batch % rows:
            raise RouteError(f"The route has {rows} rows, but the batch has {batch}.")
        return self.sequence_blends.repeat_interleave(batch // rows)

    def deltas(self, tensor: str, experts: Sequence[int]) -> dict[int, Delta]:
        """Return the deltas of those of `experts` that change a tensor."""
        found = {expert: self.experts.delta(expert, tensor) for expert in experts}
        return {expert: delta for expert, delta in found.items() if delta is not None}

    def parts(self, tensor: str, layer: int, blend: Blend) -> list[Part]:
        """Return the deltas that a blend adds to a tensor, each with its coefficient."""
        coefficients = blend.in_layer(layer)
        deltas = self.deltas(tensor, list(coefficients))
        return [(delta, coefficients[expert]) for expert, delta in deltas.items()]

    def hide_unknown_tokens(self, logits: Tensor) -> Tensor:
        """Return `logits` in which no sequence can predict a token that its expert never had."""
        layout = self.head_layout
        if not logits.numel():
            return logits
        logits = logits.clone() if logits.requires_grad else logits
        by_segment = logits.view(len(layout), -1, logits.shape[-1])
        ids, hidden = layout.unknown_tokens(logits.shape[-1], logits.device)
        hidden, lowest = layout.by_segment(hidden)[:, None], torch.finfo(logits.dtype).min
        by_segment[..., ids] = by_segment[..., ids].masked_fill(hidden, lowest)
        return logits


class RoutedCheckpoint:
    """Wraps transformers' gradient checkpointing, so that a layer runs again on the same route."""

    def __init__(self, checkpoint: Callable[..., Any]) -> None:
        self.checkpoint = checkpoint

    def __call__(self, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (context := ACTIVE.get()) is None:
            return self.checkpoint(layer, *args, **kwargs)

        def routed_layer(coefficients: Tensor, *inputs: Any, **options: Any) -> Any:
            # Each run plans afresh, since a plan may hold tensors of the other run's graph.
            route = dataclasses.replace(context.route, coefficients=coefficients)
            fresh = context.on_route(route, context.lengths)
            fresh.begin(context.batch, context.tokens, context.kept)
            with routed_by(fresh):
                return layer(*inputs, **options)

        # Reentrant checkpointing returns a gradient only to the tensors among the arguments.
        return self.checkpoint(routed_layer, context.route.coefficients, *args, **kwargs)


def route_checkpoints(backbone: nn.Module) -> None:
    """Wrap each checkpoint function. Call it often: checkpointing may be turned on at any time."""
    for attributes in map(vars, backbone.modules()):
        checkpoint = attributes.get(CHECKPOINT_FUNCTION)
        if checkpoint is not None and not isinstance(checkpoint, RoutedCheckpoint):
            attributes[CHECKPOINT_FUNCTION] = RoutedCheckpoint(checkpoint)
