"""Route a module that is no plain linear layer but has large weights, as a mixture of experts is.

Only a repository with such a module gets this file.
"""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_map_only

from .deltas import blended, stored_whole
from .products import as_linear
from .route_context import BatchLayout, Blend, RouteContext
from .routed_layers import (
    DeltaLayer,
    Forward,
    apply_deltas,
    blended_parameter,
    centre_of,
    is_plain,
)


class LazyWeight:
    """Stands in for a large blended weight, so that a module's code runs without a copy of it.

    Taking one matrix of a stack, transposing and multiplying keep it lazy, and that is all that a
    mixture of experts does. Any other use builds the blend, for that use alone.
    """

    def __init__(self, layer: DeltaLayer, centre: Tensor) -> None:
        self.layer, self.centre = layer, centre
        self.views: dict[int | str, LazyWeight] = {}
        self.forward: Forward | None = None

    def __getitem__(self, index: Any) -> Any:
        single = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if not single or self.centre.ndim != 3:
            return self.built()[index]
        number, height = int(index) % len(self.centre), self.centre.shape[1]
        if number not in self.views:
            rows, cache = (number * height, (number + 1) * height), self.layer.context.caches.views
            deltas = {
                expert: cache.get(delta, rows, partial(delta.rows, *rows))
                for expert, delta in self.layer.deltas.items()
            }
            self.views[number] = LazyWeight(self.layer._replace(deltas=deltas), self.centre[number])
        return self.views[number]

    @property
    def T(self) -> Any:
        if self.centre.ndim != 2:
            return self.built().T
        if "T" not in self.views:
            layer = self.layer._replace(transposed=not self.layer.transposed)
            self.views["T"] = LazyWeight(layer, self.centre.T)
        return self.views["T"]

    def __getattr__(self, name: str) -> Any:
        describes = name in ("shape", "ndim", "dtype", "device", "size", "dim")
        return getattr(self.centre if describes else self.built(), name)

    def built(self) -> Tensor:
        layer = self.layer
        coefficients = layer.layout.blends[0].in_layer(layer.layer)
        parts = [(delta, coefficients[expert]) for expert, delta in layer.deltas.items()]
        return as_linear(blended(as_linear(self.centre, layer.transposed), parts), layer.transposed)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.forward is None:
            weight = self.centre if is_plain(self.centre) else None
            layer = self.layer._replace(centre=partial(linear, weight=self.centre), weight=weight)
            self.forward = apply_deltas(layer, x)
        return self.forward(x) if bias is None else self.forward(x) + bias

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        x, weight, bias = [*args, None, None, None][:3]
        if isinstance(x, Tensor) and isinstance(weight, cls) and weight.ndim == 2 and not kwargs:
            if function is linear and not isinstance(bias, cls):
                return weight.linear(x, bias)
            if function.__name__ in ("matmul", "__matmul__", "mm"):
                return weight.T.linear(x)
        args, kwargs = tree_map_only(cls, cls.built, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_blend(operator: str) -> Any:
    return lambda self, *args: getattr(self.built(), operator)(*args)


# Python looks for operators on the class, and never through __getattr__.
OPERATORS = "add radd sub rsub mul rmul truediv rtruediv matmul pow neg len iter"
for _name in OPERATORS.split():
    setattr(LazyWeight, f"__{_name}__", _on_the_blend(f"__{_name}__"))


def lazy_parameter(module: Any, context: RouteContext, name: str, blend: Blend) -> Any:
    """Return a module's parameter on a blend: a LazyWeight if it is large, and else a tensor."""
    site = module.site
    parts = context.parts(site.tensors[name], site.layer, blend)
    if name not in site.large or not parts or stored_whole(parts) is not None:
        return blended_parameter(module, context, name, blend)
    deltas = context.deltas(site.tensors[name], list(blend.in_layer(site.layer)))
    # LazyWeight.linear fills in the centre, once it is known which matrix that is.
    layer = DeltaLayer(context, BatchLayout([blend]), site.layer, deltas, False, linear, None, None)
    return LazyWeight(layer, centre_of(module, name))
