"""Holds every expert's packed deltas, and bounded caches of what is derived from them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .configuration_mediator import MediatorConfig
from .deltas import Delta, Factors, Grid, Int4Factors, Sparse, Whole
from .errors import RepositoryError
from .int4_kernel import Product

# Importing an encoding registers it, and makes transformers ship its file.
ENCODINGS = (Factors, Grid, Int4Factors, Sparse, Whole)

# Kernel layouts of recently used experts may take this share of the centre's memory.
KERNEL_CACHE_SHARE = 0.2

# (expert, weight) pairs.
Mix = tuple[tuple[int, float], ...]


def blended(centre: Tensor, parts: Sequence[tuple[Delta, float]]) -> Tensor:
    """centre + sum of weight * delta, computed in fp32 and rounded once."""
    if len(parts) == 1 and parts[0][1] == 1 and isinstance(parts[0][0], Whole):
        return parts[0][0].tensor.to(centre)
    total = centre.float()
    for delta, weight in parts:
        total = total.add(delta.dense(centre), alpha=weight)
    return total.to(centre.dtype)


class LruCache:
    """Dictionaries by key, of which the least recently used are dropped."""

    def __init__(self) -> None:
        self.shelves: OrderedDict[Any, dict[Any, Any]] = OrderedDict()
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LruCache, ()

    def take(self, keys: Sequence[Any], limit: float, cost: Callable[[dict], float]) -> list[dict]:
        """The shelves for `keys`, which stay whatever they cost."""
        with self.lock:
            for key in keys:
                self.shelves.setdefault(key, {})
                self.shelves.move_to_end(key)
            while len(self.shelves) > len(keys) and sum(map(cost, self.shelves.values())) > limit:
                self.shelves.popitem(last=False)
            return [self.shelves[key] for key in keys]


class KernelShelf:
    """One expert's products for decoding, prepared when first needed."""

    BYTES = "bytes"

    def __init__(self, shelf: dict[Any, Any]) -> None:
        self.shelf = shelf

    @classmethod
    def cost(cls, shelf: dict[Any, Any]) -> int:
        return shelf.get(cls.BYTES, 0)

    def product(self, delta: Delta, transposed: bool, like: Tensor) -> Product:
        key = (delta, transposed, like.device, like.dtype)
        if key not in self.shelf:
            prepared = delta.decoding_product(transposed, like)
            if prepared is None:
                return delta.product(transposed, like)
            self.shelf[key] = prepared[0]
            self.shelf[self.BYTES] = self.cost(self.shelf) + prepared[1]
        return self.shelf[key]


class Experts(nn.ModuleList):
    """Deltas by expert and tensor index. Keys that spelled out the tensors' names would be caught
    by transformers' checkpoint conversion patterns."""

    def __init__(self, config: MediatorConfig, backbone: nn.Module) -> None:
        super().__init__()
        self.on_host = config.deltas_on_host
        self.centre_size = sum(parameter.numel() for parameter in backbone.parameters())
        self.kernels, self.folds = LruCache(), LruCache()
        for specs in config.deltas:
            deltas = nn.ModuleDict()
            for index, (name, spec) in enumerate(zip(config.tensor_names, specs, strict=True)):
                try:
                    if spec is not None:
                        shape = backbone.get_parameter(name).shape
                        deltas[str(index)] = Delta.from_spec(spec, shape)
                except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
                    raise RepositoryError(
                        f"config.json describes a delta that cannot exist: {spec!r} for {name}."
                    ) from error
            self.append(deltas)

    def delta(self, expert: int, tensor: str) -> Delta | None:
        """`tensor` is the index into the config's tensor_names, as text."""
        return self._modules[str(expert)]._modules.get(tensor)  # type: ignore[return-value]

    def parts(self, mix: Mix, tensor: str) -> list[tuple[Delta, float]]:
        found = ((self.delta(expert, tensor), weight) for expert, weight in mix)
        return [(delta, weight) for delta, weight in found if delta is not None]

    def kernel_shelves(self, experts: Sequence[int], dtype: torch.dtype) -> dict[int, KernelShelf]:
        limit = KERNEL_CACHE_SHARE * self.centre_size * dtype.itemsize
        shelves = self.kernels.take(experts, limit, KernelShelf.cost)
        return dict(zip(experts, map(KernelShelf, shelves), strict=True))

    def fold_shelf(self, mix: Mix, limit: int) -> dict[str, Tensor]:
        return self.folds.take([mix], limit, lambda shelf: 1)[0]

    def forget(self) -> None:
        """Drop what was derived from tensors that have since changed."""
        self.kernels, self.folds = LruCache(), LruCache()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def stay_on_host(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", fn(tensor.new_empty(0)).dtype)

        self.forget()
        return super()._apply(stay_on_host if self.on_host else fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.forget()
        super()._load_from_state_dict(*args, **kwargs)
