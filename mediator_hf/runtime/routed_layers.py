"""Plan each kind of module's forward pass on the routes of a call.

A linear layer adds its deltas' products to its output, and an embedding their rows. Any other
module runs its stock code on a shallow copy that holds blended parameters, which it gets from
its method `on_blend`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .deltas import Delta, Whole, blended, stored_whole
from .products import Product, as_linear, exact_product, int4_product, is_heavy
from .route_context import ACTIVE, BatchLayout, Blend, ExpertWeights, RouteContext, upload

Forward = Callable[..., Any]
# For so few tokens, a low-rank product of them all costs less than picking an expert's out.
FEW_TOKENS = 32


class DeltaLayer(NamedTuple):
    """A linear layer that is to compute centre(x) + sum of coefficient * delta @ x.

    Attributes:
        layer: The number of its decoder layer, by which `layout` gives the coefficients.
        deltas: The deltas of the experts that the routes use, by expert.
        transposed: Whether they are stored as [inputs, outputs], as those of a Conv1D are.
        centre: The layer's forward with no deltas.
        weight: The centre's weight [outputs, inputs], or None if it is quantised.
        bias: The bias that `centre` adds.
        shifts: What each blend adds to that bias, as float32 [blends, outputs], if any does.
    """

    context: RouteContext
    layout: BatchLayout
    layer: int
    deltas: dict[int, Delta]
    transposed: bool
    centre: Forward
    weight: Tensor | None
    bias: Tensor | None
    shifts: Tensor | None = None

    def product(self, expert: int, x: Tensor) -> Product:
        """Return one expert's product for inputs like `x`. A decoding step may round."""
        context, delta = self.context, self.deltas[expert]
        if not context.config.fast_kernels or isinstance(delta, Whole):
            return exact_product(delta, self.transposed, x)
        # Neither the batch nor a prompt's padding picks the path, so a row equals its solo run.
        writing = context.generating or context.tokens == 1
        may_round = writing and not (x.requires_grad or context.learning)
        build = int4_product if may_round and is_heavy(delta) else exact_product
        key = build, self.transposed, x.device, x.dtype
        return context.products[expert].get(delta, key, partial(build, delta, self.transposed, x))

    def with_products(self, products: dict[int, Product], device: torch.device) -> Forward:
        """Return a forward that adds `products`, by expert, to the centre's output."""
        terms = [
            (product, self.layout.weights(self.layer, expert, device))
            for expert, product in products.items()
        ]
        centre = self._scaled_centre(list(products), device)
        # Several products are summed in float32, which rounds once and saves a cast for each.
        widen = len(terms) > 1 and device.type == "cpu"

        def forward(x: Tensor) -> Tensor:
            y = centre(x)
            if not y.numel():
                return y
            total = y.float() if widen and y.itemsize < 4 else writable(y)
            inputs, outputs = x.reshape(-1, x.shape[-1]), total.view(-1, y.shape[-1])
            for product, weights in terms:
                add_product(outputs, inputs, product, weights)
            return total.to(y.dtype) if widen else total

        return forward if terms else centre

    def shifted(self, forward: Forward) -> Forward:
        """Return `forward` with the `shifts` added to its output."""
        if self.shifts is None:
            return forward
        shifts = self.layout.by_segment(self.shifts)[:, None]
        return lambda x: by_segment(forward(x), len(shifts), shifts.add)

    def _scaled_centre(self, experts: list[int], device: torch.device) -> Forward:
        """Return the centre's forward, less the share that whole deltas take from its weight."""
        wholes = [expert for expert in experts if isinstance(self.deltas[expert], Whole)]
        if not wholes:
            return self.centre
        kept = 1 - self.layout.coefficients(self.layer, wholes).sum(1).view(-1, 1, 1).to(device)
        # The centre's bias is scaled along with its weight, so the share that it loses is put back.
        bias = 0 if self.bias is None else (1 - kept) * self.bias.to(device)
        centre = self.centre
        return lambda x: by_segment(centre(x), len(kept), lambda y: y * kept + bias)


def writable(y: Tensor) -> Tensor:
    """Return `y` in a form that may be changed in place, which a quantiser's output may not be."""
    return y.contiguous().clone() if y.requires_grad else y.contiguous()


def add_product(y: Tensor, x: Tensor, product: Product, weights: ExpertWeights) -> None:
    """Add one expert's weighted product with `x` [tokens, inputs] to `y` [tokens, outputs]."""
    coefficients, shared, users, used = weights
    if shared is not None:
        y.add_(product.multiply(x), alpha=shared)
    elif users is None or used is None or (product.factors and len(x) <= FEW_TOKENS):
        segments = y.view(len(coefficients), -1)
        segments.addcmul_(product.multiply(x).reshape_as(segments), coefficients)
    else:
        chosen = x.reshape(len(coefficients), -1).index_select(0, users).view(-1, x.shape[1])
        change = product.multiply(chosen).reshape(len(users), -1) * used
        y.view(len(coefficients), -1).index_add_(0, users, change.to(y.dtype))


def apply_deltas(layer: DeltaLayer, x: Tensor) -> Forward:
    """Return the layer's forward for inputs like `x`.

    This is the seam. Every product with a delta is planned here, so this is where the kernels of
    an installed mediator-hf take over.
    """
    if not layer.deltas and layer.shifts is None:
        return layer.centre
    kernels = layer.context.kernels
    if kernels is not None and (forward := kernels.apply_deltas(layer, x)) is not None:
        return forward
    products = {expert: layer.product(expert, x) for expert in layer.deltas}
    return layer.shifted(layer.with_products(products, x.device))


def by_segment(y: Tensor, segments: int, change: Forward) -> Tensor:
    """Apply `change` to `y` seen as [segments, tokens, width], and keep its shape and dtype."""
    if not y.numel():
        return y
    return change(y.reshape(segments, -1, y.shape[-1])).to(y.dtype).view(y.shape)


def is_plain(weight: Any) -> bool:
    """Say if a weight is ordinary floats. Quantisers keep their codes in subclasses."""
    return type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point()


def centre_of(module: nn.Module, name: str) -> Any:
    """Return a parameter without the deltas that an irregular module's attribute would have."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)


def blended_parameter(module: Any, context: RouteContext, name: str, blend: Blend) -> Tensor:
    """Return a module's parameter with a blend's deltas added. Vectors are kept for the call."""
    tensor, centre = module.site.tensors[name], centre_of(module, name)
    if tensor in blend.vectors:
        return blend.vectors[tensor].to(centre.device)
    parts = context.parts(tensor, module.site.layer, blend)
    parameter = blended(centre, parts) if parts else centre
    if centre.ndim < 2:
        # A blend may outlast its experts, so it must not hold a tensor of theirs.
        parameter = parameter if stored_whole(parts) is None else parameter.clone()
        blend.vectors[tensor] = parameter
    return parameter


def plan_linear(context: RouteContext, module: Any, layout: BatchLayout, x: Tensor) -> Forward:
    """Plan a linear layer. A bias that cannot be put in the centre's place shifts the output."""
    site, weight, bias = module.site, centre_of(module, "weight"), centre_of(module, "bias")
    weight = as_linear(weight, module.is_conv1d) if is_plain(weight) else None
    experts = layout.experts(site.layer)
    deltas = context.deltas(site.tensors["weight"], experts) if "weight" in site.tensors else {}
    if layout.uniform and len(deltas) == 1:
        parts = context.parts(site.tensors["weight"], site.layer, layout.blends[0])
        if (whole := stored_whole(parts)) is not None:
            weight = as_linear(whole.to(x if weight is None else weight), site.transposed)
            deltas = {}
    shifts = None
    if "bias" in site.tensors and context.deltas(site.tensors["bias"], experts):
        biases = [blended_parameter(module, context, "bias", blend) for blend in layout.blends]
        if layout.uniform and weight is not None:
            bias = biases[0]
        else:
            shifts = torch.stack(biases).float() - bias.float()
    centre = module.stock_forward if weight is None else lambda x: linear(x, weight, bias)
    layer = DeltaLayer(context, layout, site.layer, deltas, site.transposed, centre, weight, bias)
    return apply_deltas(layer if shifts is None else layer._replace(shifts=shifts), x)


def plan_embedding(context: RouteContext, module: Any, layout: BatchLayout, _: Tensor) -> Forward:
    """Plan an embedding, which decodes only the rows of its deltas that it looks up."""
    site, centre, batch = module.site, module._parameters["weight"], context.batch
    deltas = context.deltas(site.tensors["weight"], layout.experts(site.layer))
    if not deltas:
        return centre.__getitem__
    whole = stored_whole(context.parts(site.tensors["weight"], site.layer, layout.blends[0]))
    if layout.uniform and whole is not None:
        return lambda ids: whole[ids.to(whole.device)].to(centre)

    def look_up(segments: Tensor) -> Tensor:
        vectors = centre[segments].float()
        for expert, delta in deltas.items():
            coefficients, _, users, used = layout.weights(site.layer, expert, vectors.device)
            if users is None or used is None:
                vectors.addcmul_(delta.lookup(segments, centre), coefficients[..., None])
            else:
                change = delta.lookup(segments[users], centre) * used[..., None]
                vectors.index_add_(0, users, change)
        return vectors.to(centre.dtype)

    in_kernel = None
    if context.kernels is not None:
        stock = centre.__getitem__
        layer = DeltaLayer(context, layout, site.layer, deltas, False, stock, centre, None)
        in_kernel = context.kernels.apply_lookup(layer, look_up)

    def forward(ids: Tensor) -> Tensor:
        # Position ids may come as one row for the whole batch.
        if not layout.uniform and (ids.ndim == 1 or len(ids) != batch):
            ids = ids.expand(batch, -1)
        return (in_kernel or look_up)(ids.reshape(len(layout), -1)).view(*ids.shape, -1)

    return forward


def with_parameters(module: Any, parameters: dict[str, Any]) -> Forward:
    """Return the stock forward of a shallow copy of `module` that holds other parameters."""
    shallow_copy = object.__new__(type(module))
    vars(shallow_copy).update(vars(module), is_shallow_copy=True)
    vars(shallow_copy)["_parameters"] = {**module._parameters, **parameters}
    forward = type(module).stock_forward
    if any(not isinstance(each, Tensor | None) and each.ndim > 2 for each in parameters.values()):
        # Of the ways to run a mixture of experts, only the plain loop can take a LazyWeight.
        forward = inspect.unwrap(forward)
    return partial(forward, shallow_copy)


def by_groups(groups: list[Tensor], forwards: list[Forward], device: torch.device) -> Forward:
    """Return a forward that runs each group of segments, on the first axis, through its own."""
    order, sizes = torch.cat(groups), [len(group) for group in groups]
    order, undo = upload(order, device), upload(order.argsort(), device)

    def reordered(value: Tensor, index: Tensor) -> Tensor:
        if len(value) == len(index):
            return value[index]
        return value.unflatten(0, (len(index), -1))[index].flatten(0, 1)

    def split(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return [value] * len(groups)
        return reordered(value, order).split([size * len(value) // len(order) for size in sizes])

    def join(*pieces: Tensor) -> Tensor:
        return reordered(torch.cat(pieces), undo)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given, named = [*map(split, args)], {name: split(value) for name, value in kwargs.items()}
        outputs = [
            run(*[pieces[n] for pieces in given], **{k: pieces[n] for k, pieces in named.items()})
            for n, run in enumerate(forwards)
        ]
        return join(*outputs) if isinstance(outputs[0], Tensor) else tuple(map(join, *outputs))

    return forward


def token_axis(value: Any, batch: int, tokens: int) -> int | None:
    """Return the axis of the tokens in [batch, ...]. Heads may come first, but not in memory."""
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

    output = forward(*map(split, args), **{name: split(value) for name, value in kwargs.items()})
    return join(output) if isinstance(output, Tensor) else tuple(map(join, output))


def plan_general(
    context: RouteContext, module: Any, layout: BatchLayout, *args: Any, **kwargs: Any
) -> Forward:
    """Plan a norm, a mixture of experts or any other module: one run for each distinct blend."""
    site = module.site
    parameters = [
        {name: module.on_blend(context, name, blend) for name in site.tensors}
        for blend in layout.blends
    ]
    if layout.uniform:
        return with_parameters(module, parameters[0])
    # Blends that leave the module alone all have the centre's parameters, and share a run.
    alike: dict[tuple[int, ...], list[int]] = {}
    for number, chosen in enumerate(parameters):
        alike.setdefault(tuple(map(id, chosen.values())), []).append(number)
    forwards = [with_parameters(module, parameters[first]) for first, *_ in alike.values()]
    if len(forwards) == 1:
        return forwards[0]
    batch, tokens = context.batch, len(layout) // context.batch
    if context.kernels is not None and len(args) == 1 and not kwargs:
        axis = token_axis(args[0], batch, tokens) if context.packed else None
        run = partial(with_parameters, module)
        if forward := context.kernels.apply_vectors(module, run, parameters, layout, args[0], axis):
            return forward
    groups = [[layout.segments_by_blend[number] for number in group] for group in alike.values()]
    device = next(iter(parameters[0].values())).device
    forward = by_groups([*map(torch.cat, groups)], forwards, device)
    return partial(token_by_token, forward, batch, tokens) if context.packed else forward


def following_routes(planner: Callable[..., Forward], stock_forward: Forward) -> Forward:
    """Return a module's forward method: `stock_forward` outside a call, and else its plan."""

    @torch.compiler.disable
    def plan(context: RouteContext, module: Any, *args: Any, **kwargs: Any) -> Forward:
        layout = context.head_layout if module.site.is_head else context.layout
        planned = planner(context, module, layout, *args, **kwargs)
        context.reached.add(module)
        if not context.offloaded:
            context.plans[module] = planned
        return planned

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (context := ACTIVE.get()) is None:
            return stock_forward(self, *args, **kwargs)
        return (context.plans.get(self) or plan(context, self, *args, **kwargs))(*args, **kwargs)

    return forward
