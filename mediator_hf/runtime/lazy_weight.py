"""Stands in for a large blended weight, so that a module's own code runs without a copy of it."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_map_only

from .experts import Matrix, Mix, blended
from .route_context import Layout, RouteContext
from .routed_linear import DeltaPlan, is_plain


class LazyWeight:
    """`centre` plus a mix of the deltas of `matrix`.

    Taking one matrix of a stack, transposing and multiplying keep it lazy. That is all that the
    layers of a mixture of experts do. Any other use builds the blend, for that use alone.
    """

    def __init__(
        self, context: RouteContext, layout: Layout, matrix: Matrix, centre: Tensor, plans: Any
    ) -> None:
        self.context, self.layout, self.plans = context, layout, plans
        self.matrix, self.centre = matrix, centre

    def _view(self, matrix: Matrix, centre: Tensor) -> "LazyWeight":
        return LazyWeight(self.context, self.layout, matrix, centre, self.plans)

    def __getitem__(self, index: Any) -> Any:
        single = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if not single or self.centre.ndim != 3:
            return self.built()[index]
        number, height = int(index) % len(self.centre), self.centre.shape[1]
        rows = number * height, (number + 1) * height
        return self._view(self.matrix._replace(rows=rows), self.centre[number])

    @property
    def T(self) -> Any:
        if self.centre.ndim != 2:
            return self.built().T
        matrix = self.matrix._replace(transposed=not self.matrix.transposed)
        return self._view(matrix, self.centre.T)

    def __getattr__(self, name: str) -> Any:
        describes = name in ("shape", "ndim", "dtype", "device", "size", "dim")
        return getattr(self.centre if describes else self.built(), name)

    def built(self) -> Tensor:
        mix: Mix = self.layout.mixes[0]
        found = ((self.context.experts.delta_of(e, self.matrix), weight) for e, weight in mix)
        parts = [(delta, weight) for delta, weight in found if delta is not None]
        if self.matrix.transposed:
            return blended(self.centre.T, parts).T
        return blended(self.centre, parts)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if (plan := self.plans.get(self.matrix)) is None:
            plan = self.plans[self.matrix] = DeltaPlan.of(self.context, self.layout, self.matrix, x)
        if is_plain(self.centre):
            y = plan.linear(x, self.centre, None)
        else:
            y = plan.add(linear(x, self.centre), x)
        return y if bias is None else y + bias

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


# Python looks for these on the class alone.
OPERATORS = "add radd sub rsub mul rmul truediv rtruediv matmul pow neg len iter"
for _name in OPERATORS.split():
    setattr(LazyWeight, f"__{_name}__", _on_the_blend(f"__{_name}__"))
