"""Routes any other module, by running its stock code on a twin that holds blended parameters."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .experts import Matrix, Mix
from .lazy_weight import LazyWeight
from .route_context import ACTIVE, Layout, RouteContext
from .routed_linear import centre_of, is_plain

Forward = Callable[..., Any]
# Their filters are short, and go to kernels that need a real tensor.
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def with_parameters(module: nn.Module, parameters: dict[str, Any]) -> Any:
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, _parameters={**module._parameters, **parameters})
    twin.__dict__["is_twin"] = True
    return twin


def is_large(module: nn.Module, parameter: Tensor) -> bool:
    if isinstance(module, CONVOLUTIONS):
        return False
    return parameter.ndim > 2 or (parameter.ndim == 2 and isinstance(module, nn.Linear))


def parameter_on_mix(context: RouteContext, module: Any, name: str, mix: Mix) -> Any:
    tensor, centre = module.routed[name], centre_of(module, name)
    if not context.experts.parts(mix, tensor):
        return centre
    if not is_large(module, centre) or context.replaces(tensor):
        return context.replacement(tensor, centre, mix)
    layout = Layout([mix], context.sequences, len(context.experts))
    return LazyWeight(context, layout, Matrix(tensor), centre, {})


def lend(self: Any, name: str) -> Any:
    """An irregular module's __getattr__. Whoever reads a parameter gets the route's."""
    value: Any = nn.Module.__getattr__(self, name)
    context, own = ACTIVE.get(), vars(self)
    if context is None or not context.uniform or "is_twin" in own or name not in own["routed"]:
        return value
    # A quantised layer reads its own parameters, and its deltas are added to the result.
    if not all(is_plain(each) for each in self._parameters.values() if each is not None):
        return value
    if value.is_meta:
        return value
    if (lent := context.lent.get((self, name))) is None:
        lent = parameter_on_mix(context, self, name, context.mixes[0])
        small = value.ndim < 2 or isinstance(lent, LazyWeight) or isinstance(self, CONVOLUTIONS)
        if small and not context.offloaded:
            context.lent[self, name] = lent
    return lent


def on_mix(context: RouteContext, module: Any, mix: Mix) -> Forward:
    """The module's forward on one route."""
    parameters = {name: parameter_on_mix(context, module, name, mix) for name in module.routed}
    forward = type(module).stock_forward
    if any(isinstance(own, LazyWeight) and own.ndim > 2 for own in parameters.values()):
        # Only the plain loop over a layer's experts takes their matrices one at a time.
        forward = inspect.unwrap(forward)
    return partial(forward, with_parameters(module, parameters))


def by_groups(groups: list[tuple[Tensor, Forward]], *args: Any, **kwargs: Any) -> Any:
    """Run each group of units through its own forward. Units lie along the first axis."""
    order = torch.cat([units for units, _ in groups]).argsort()

    def take(value: Any, units: Tensor) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.unflatten(0, (len(order), -1))[units].flatten(0, 1)

    def join(*pieces: Tensor) -> Tensor:
        return take(torch.cat(pieces), order)

    outputs = [
        forward(*(take(v, units) for v in args), **{k: take(v, units) for k, v in kwargs.items()})
        for units, forward in groups
    ]
    return join(*outputs) if isinstance(outputs[0], Tensor) else tuple(map(join, *outputs))


def grouped(context: RouteContext, layout: Layout, module: Any) -> Forward:
    """Routes that differ only in experts that leave this module alone share a group."""
    present = {expert for tensor in module.routed.values() for expert, _ in context.deltas(tensor)}
    alike: dict[Mix, list[int]] = {}
    for number, mix in enumerate(layout.mixes):
        alike.setdefault(tuple(part for part in mix if part[0] in present), []).append(number)
    forwards = [on_mix(context, module, layout.mixes[first]) for first, *_ in alike.values()]
    if len(forwards) == 1:
        return forwards[0]
    units = (torch.cat([layout.units_by_mix[n] for n in own]) for own in alike.values())
    return partial(by_groups, list(zip(units, forwards, strict=True)))


def stacked(context: RouteContext, layout: Layout, module: Any, shape: list[int]) -> Forward:
    """One pass with every unit's own vectors side by side, for a module that broadcasts them."""
    parameters = {}
    for name, tensor in module.routed.items():
        own = [context.replacement(tensor, centre_of(module, name), mix) for mix in layout.mixes]
        parameters[name] = layout.by_unit(own).view(shape)
    return with_parameters(module, parameters).stock_forward


@torch.no_grad()
def broadcasts(module: Any, x: Tensor) -> bool:
    """Whether each row may have its own vectors, as in most norms. It is tried on made-up ones."""
    known = vars(module).setdefault("broadcasts", {})
    if x.ndim not in known:
        sample = torch.arange(2 * x.shape[-1], device=x.device).sin().to(x.dtype)
        sample = sample.view(2, *[1] * (x.ndim - 2), -1).expand(2, *[2] * (x.ndim - 2), -1)
        vectors = {name: centre_of(module, name) for name in module.routed}
        rows = [{name: own + shift for name, own in vectors.items()} for shift in (1, 2)]
        shape = (2, *[1] * (x.ndim - 2), -1)
        both = {name: torch.stack([row[name] for row in rows]).view(shape) for name in vectors}
        try:
            apart = [with_parameters(module, row).stock_forward(sample) for row in rows]
            together = with_parameters(module, both).stock_forward(sample)
            known[x.ndim] = all(torch.equal(together[n], apart[n][n]) for n in range(2))
        except (RuntimeError, TypeError, ValueError):
            known[x.ndim] = False
    return known[x.ndim]


def token_axis(value: Any, batch: int, tokens: int) -> int | None:
    """Where the tokens lie in [batch, ...]. Heads may come first, but in memory tokens do."""
    if not isinstance(value, Tensor) or value.ndim < 3 or len(value) != batch:
        return None
    axes = (axis for axis in range(1, value.ndim - 1) if value.shape[axis] == tokens)
    return max(axes, key=value.stride, default=None)


def token_by_token(forward: Forward, batch: int, tokens: int, *args: Any, **kwargs: Any) -> Any:
    """Give `forward` each token of packed rows as a row of its own."""
    axes: dict[int, int] = {}

    def split(value: Any) -> Any:
        if (axis := token_axis(value, batch, tokens)) is None:
            return value
        axes[value.ndim] = axis
        return value.movedim(axis, 1).flatten(0, 1)[:, None].movedim(1, axis)

    def join(value: Tensor) -> Tensor:
        if (axis := axes.get(value.ndim)) is None:
            return value
        return value.select(axis, 0).unflatten(0, (batch, tokens)).movedim(1, axis)

    output = forward(*map(split, args), **{name: split(own) for name, own in kwargs.items()})
    return join(output) if isinstance(output, Tensor) else tuple(map(join, output))


def unit_shape(context: RouteContext, layout: Layout, x: Tensor) -> list[int] | None:
    """The shape in which one vector a unit broadcasts over `x`, if there is one."""
    shape = [len(x), *[1] * (x.ndim - 2), -1]
    if len(x) == len(layout):
        return shape
    batch = context.shape[0]
    if context.packed and (axis := token_axis(x, batch, len(layout) // batch)) is not None:
        shape[axis] = x.shape[axis]
        return shape
    return None


@torch.compiler.disable
def plan_general(context: RouteContext, module: Any, args: Any, kwargs: Any) -> Forward:
    layout = context.layout_of(module)
    plan: Forward
    if layout.uniform:
        plan = on_mix(context, module, layout.mixes[0])
    elif (
        len(args) == 1
        and not kwargs
        and all(centre_of(module, name).ndim == 1 for name in module.routed)
        and (shape := unit_shape(context, layout, args[0]))
        and broadcasts(module, args[0])
    ):
        plan = stacked(context, layout, module, shape)
    else:
        plan, batch = grouped(context, layout, module), context.shape[0]
        if context.packed:
            plan = partial(token_by_token, plan, batch, len(layout) // batch)
    context.keep_plan(module, plan)
    return plan


def general_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    context = ACTIVE.get()
    if context is None:
        return self.stock_forward(*args, **kwargs)
    return (context.plans.get(self) or plan_general(context, self, args, kwargs))(*args, **kwargs)
