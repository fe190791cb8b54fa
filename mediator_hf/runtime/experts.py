"""Every expert's packed deltas, and bounded caches of what is derived from them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .configuration_mediator import ExpertRecord, MediatorConfig
from .deltas import Delta, Whole
from .errors import RepositoryError

# The decoding products of recently used experts may take this share of the centre's memory.
PRODUCT_CACHE_SHARE = 0.2

# (expert, weight) pairs.
Mix = tuple[tuple[int, float], ...]


class Matrix(NamedTuple):
    """A tensor, or a range of its `rows`, as a linear layer's weight."""

    tensor: str
    transposed: bool = False
    rows: tuple[int, int] | None = None


def blended(centre: Tensor, parts: Sequence[tuple[Delta, float]]) -> Tensor:
    """centre + sum of weight * delta, computed in fp32 and rounded once."""
    if len(parts) == 1 and parts[0][1] == 1 and isinstance(parts[0][0], Whole):
        return parts[0][0].tensor.to(centre)
    total = centre.float()
    for delta, weight in parts:
        total = total.add(delta.dense(centre), alpha=weight)
    return total.to(centre.dtype)


class CacheEntry(dict[Any, Any]):
    """What has been derived from one expert. Calls fill it as they go, and add to its `cost`."""

    def __init__(self, cost: int) -> None:
        self.cost = cost


class LruCache:
    def __init__(self) -> None:
        self.entries: OrderedDict[int, CacheEntry] = OrderedDict()
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LruCache, ()

    def take(self, experts: Sequence[int], limit: float, cost: int = 0) -> dict[int, CacheEntry]:
        """The entries of `experts`. The oldest others go while the total cost is over `limit`."""
        with self.lock:
            entries = self.entries
            for expert in experts:
                entries.setdefault(expert, CacheEntry(cost))
                entries.move_to_end(expert)
            while len(entries) > len(experts) and sum(e.cost for e in entries.values()) > limit:
                entries.popitem(last=False)
            return {expert: entries[expert] for expert in experts}


class Derived(dict[Any, Any]):
    """Holds views of the deltas, and pointers to them, which a copy of the model must not share."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Derived, ()


def blank_deltas(expert: ExpertRecord, tensor_names: list[str], backbone: nn.Module) -> nn.Module:
    """Return the deltas that a record describes, with tensors that are yet to be loaded."""
    deltas = nn.ModuleDict()
    for index, (name, spec) in enumerate(zip(tensor_names, expert.deltas, strict=True)):
        try:
            if spec is not None:
                deltas[str(index)] = Delta.from_spec(spec, backbone.get_parameter(name).shape)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise RepositoryError(
                f"config.json describes a delta that cannot exist: {spec!r} for {name}."
            ) from error
    return deltas


class Experts(nn.Module):
    """Holds each expert's deltas under its id, and within that by the index of their tensor.

    Experts with equal deltas have one id, and so share them. Callers name an expert by its index
    in the config's `experts`, which is also its column in a route.
    """

    def __init__(self, config: MediatorConfig, backbone: nn.Module) -> None:
        super().__init__()
        self.on_host = config.deltas_on_host
        self.centre_size = sum(parameter.numel() for parameter in backbone.parameters())
        irregular = set(config.irregular_tensors)
        self.irregular = [str(n) for n, name in enumerate(config.tensor_names) if name in irregular]
        self.clear_caches()
        self.ids = [expert.id for expert in config.experts]
        for expert in config.experts:
            self.add_module(expert.id, blank_deltas(expert, config.tensor_names, backbone))

    def __len__(self) -> int:
        return len(self.ids)

    def delta(self, expert: int, tensor: str) -> Delta | None:
        """Return an expert's delta, if any. `tensor` is an index into tensor_names, as text."""
        deltas: Any = self._modules[self.ids[expert]]
        return deltas._modules.get(tensor)

    def damage(self) -> dict[str, str]:
        """Return what is wrong with any loaded delta, by its key in the model."""
        deltas = (
            pair for pair in self.named_modules(prefix="experts") if isinstance(pair[1], Delta)
        )
        return {key: f"is damaged: {fault}" for key, delta in deltas if (fault := delta.damage())}

    def delta_of(self, expert: int, matrix: Matrix) -> Delta | None:
        delta = self.delta(expert, matrix.tensor)
        if delta is None or matrix.rows is None:
            return delta
        if (delta, matrix.rows) not in self.slices:
            self.slices[delta, matrix.rows] = delta.rows(*matrix.rows)
        return self.slices[delta, matrix.rows]

    def parts(self, mix: Mix, tensor: str) -> list[tuple[Delta, float]]:
        found = ((self.delta(expert, tensor), weight) for expert, weight in mix)
        return [(delta, weight) for delta, weight in found if delta is not None]

    def cached_products(self, experts: Sequence[int], dtype: torch.dtype) -> dict[int, CacheEntry]:
        return self.products.take(experts, PRODUCT_CACHE_SHARE * self.centre_size * dtype.itemsize)

    def cached_weights(self, expert: int, limit: int) -> CacheEntry:
        """One expert's folded weights, among those of at most `limit` experts."""
        return self.folds.take([expert], limit, cost=1)[expert]

    def clear_caches(self) -> None:
        """What was derived from tensors must not outlive a change to them."""
        self.products, self.folds = LruCache(), LruCache()
        self.slices, self.kernel_layers = Derived(), Derived()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def stay_on_host(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", fn(tensor.new_empty(0)).dtype)

        self.clear_caches()
        return super()._apply(stay_on_host if self.on_host else fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.clear_caches()
        super()._load_from_state_dict(*args, **kwargs)
