"""Adds the experts' products to a linear layer's output."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .cpu_kernel import (
    FEW_TOKENS,
    MANY_TOKENS,
    SHORTEST_ROW,
    KernelLayer,
    described,
    has_bfloat16,
    kernel_takes,
)
from .deltas import Delta, LowRankProduct, Product, Whole, as_linear
from .experts import Matrix
from .route_context import ACTIVE, Gate, Layout, RouteContext

# Changes the output in place: (output, input), with one token a row.
Term = Callable[[Tensor, Tensor], Any]


def expert_term(product: Product, gate: Gate) -> Term:
    """Runs one expert's product on the units that use it."""
    if gate.same:
        return lambda y, x: y.add_(product(x), alpha=gate.first)
    count, units = len(gate.every), gate.units

    def add(y: Tensor, x: Tensor) -> None:
        own = x.reshape(count, -1).index_select(0, units).view(-1, x.shape[1])
        change = product(own).reshape(len(units), -1) * gate.own
        y.view(count, -1).index_add_(0, units, change.to(y.dtype))

    return add


def fused_term(products: Sequence[tuple[LowRankProduct, Gate]]) -> Term:
    """Joined factors serve any mix of routes, with each unit's gates between the two products."""
    down, up = products[0][0].down.T, products[0][0].up.T
    if len(products) > 1:
        down = torch.cat([product.down for product, _ in products]).T
        up = torch.cat([product.up for product, _ in products], dim=1).T
    gates = torch.cat([gate.every.expand(-1, len(own.down)) for own, gate in products], dim=1)
    gates = gates[:, None].to(down.dtype)

    def add(y: Tensor, x: Tensor) -> None:
        inner = x.to(down.dtype).mm(down)
        inner.view(len(gates), -1, len(up)).mul_(gates)
        if y.dtype == up.dtype:
            y.addmm_(inner, up)
        else:
            y.add_(inner.mm(up))

    return add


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


def by_unit(y: Tensor, table: Tensor) -> Tensor:
    return y.view(len(table), -1, y.shape[-1])


def product_of(context: RouteContext, expert: int, delta: Delta, matrix: Matrix, x: Tensor) -> Any:
    # Neither the batch nor a prompt's padding picks the path, so a row equals its solo run.
    may_round = (context.generating or context.decoding) and not x.requires_grad
    if not context.config.fast_kernels or not (may_round or delta.decodes_exactly):
        return delta.product(matrix.transposed, x)
    cached, key = context.cached_products[expert], (matrix, x.device, x.dtype)
    if key not in cached:
        if (prepared := delta.decoding_product(matrix.transposed, x)) is None:
            return delta.product(matrix.transposed, x)
        cached[key], nbytes = prepared
        cached.cost += nbytes
    return cached[key]


def kernel_layer(context: RouteContext, matrix: Matrix) -> KernelLayer:
    layers = context.experts.kernel_layers
    if matrix not in layers:
        deltas = [context.experts.delta_of(e, matrix) for e in range(len(context.experts))]
        sizes = next((own.width, own.height) for own in deltas if own is not None)
        inputs, outputs = sizes[::-1] if matrix.transposed else sizes
        structs = [described(delta, matrix.transposed) for delta in deltas]
        layers[matrix] = KernelLayer(structs, inputs, outputs, matrix.transposed)
    return layers[matrix]


class DeltaPlan(NamedTuple):
    """How the deltas of one matrix are applied: in the CPU `kernel`, and as `terms` in torch.

    An expert that is stored whole takes its share from the centre's product, of which `kept` stays.
    """

    gates: Tensor
    kernel: KernelLayer | None = None
    terms: Sequence[Term] = ()
    kept: Tensor | None = None

    @classmethod
    def of(cls, context: RouteContext, layout: Layout, matrix: Matrix, x: Tensor) -> "DeltaPlan":
        kernel, left = None, layout.chosen
        learning = torch.is_grad_enabled()
        if context.config.fast_kernels and not learning and kernel_takes(x):
            kernel = kernel_layer(context, matrix)
            kernel.follow(left)
            left = [expert for expert in left if expert not in kernel.experts]
            kernel = kernel if len(left) < len(layout.chosen) else None
        products, kept = [], None
        for expert in left:
            if (delta := context.experts.delta_of(expert, matrix)) is not None:
                gate = layout.gate(expert, x.device)
                products.append((product_of(context, expert, delta, matrix, x), gate))
                if isinstance(delta, Whole):
                    kept = (1 if kept is None else kept) - gate.every[..., None]
        return cls(layout.weights, kernel, weight_terms(products, x) if products else (), kept)

    def add(self, y: Tensor, x: Tensor) -> Tensor:
        """`y` is the centre's output, which is changed."""
        if not y.numel() or not (self.kernel or self.terms):
            return y
        y = y.contiguous()
        if self.terms:
            if y.requires_grad:
                # A quantiser's own autograd function may have returned a view.
                y = y.clone()
            flat, inputs = y.view(-1, y.shape[-1]), x.reshape(-1, x.shape[-1])
            if self.kept is not None:
                by_unit(flat, self.kept).mul_(self.kept)
            for term in self.terms:
                term(flat, inputs)
        if unpacked := self.unpacked(x) if y.dtype is x.dtype else None:
            return add_products(y, x, unpacked)
        if self.kernel:
            self.kernel.add(y, x, self.gates)
        return y

    def unpacked(self, x: Tensor) -> list[list[Tensor]] | None:
        """The kernel's deltas in bfloat16, if one route has tokens enough to pay for that."""
        kernel = self.kernel
        if not kernel or x.numel() < MANY_TOKENS * kernel.inputs or len(self.gates) > 1:
            return None
        if x.dtype is not torch.bfloat16 or not has_bfloat16():
            return None
        gates = {e: gate for e, gate in enumerate(self.gates[0].tolist()) if gate}
        if all(map(kernel.is_light, gates)):
            return None
        return [kernel.unpacked(e, gate) for e, gate in gates.items() if e in kernel.experts]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The whole layer, for a centre's `weight` [outputs, inputs] that is not quantised."""
        kernel = self.kernel
        if (
            kernel
            and not self.terms
            and 0 < x.numel() <= FEW_TOKENS * kernel.inputs
            and kernel.inputs >= SHORTEST_ROW
            and is_dense(weight, x, (kernel.outputs, kernel.inputs))
            and (bias is None or is_dense(bias, x, (kernel.outputs,)))
        ):
            return kernel.linear(x, weight, bias, self.gates)
        if not self.terms and (unpacked := self.unpacked(x)):
            # A grid is as large as the weight, so one product serves both.
            weight = sum((own[0].T for own in unpacked if len(own) == 1), weight)
            return add_products(
                linear(x, weight, bias), x, [own for own in unpacked if len(own) > 1]
            )
        return self.add(linear(x, weight, bias), x)


def add_products(y: Tensor, x: Tensor, deltas: list[list[Tensor]]) -> Tensor:
    """Each delta is one matrix or two factors, by which `x` is multiplied in turn."""
    y, inputs = y.contiguous(), x.reshape(-1, x.shape[-1])
    for *down, up in deltas:
        y.view(len(inputs), -1).addmm_(inputs @ down[0] if down else inputs, up)
    return y


def is_dense(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether the kernel may read the tensor through a pointer."""
    alike = tensor.dtype is x.dtype and tensor.is_cpu
    return alike and tensor.shape == shape and tensor.is_contiguous()


def is_plain(weight: Any) -> bool:
    """Quantisers keep their codes in subclasses."""
    return type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point()


def centre_of(module: nn.Module, name: str) -> Any:
    """A parameter without its deltas, which an irregular module's attribute would have."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)


class LinearPlan(NamedTuple):
    """A `weight` and a `bias` to use in place of the centre's, and `shifts` of each unit's bias.

    A layer that is not `plain` runs its own forward, which alone can read its weight.
    """

    plain: bool
    weight: Tensor | None
    bias: Tensor | None
    deltas: DeltaPlan
    shifts: Tensor | None


@torch.compiler.disable
def plan_linear(context: RouteContext, module: Any, x: Tensor) -> LinearPlan:
    layout = context.layout_of(module)
    centre = centre_of(module, "weight")
    plain, weight, deltas = is_plain(centre), None, DeltaPlan(layout.weights)
    # An irregular layer comes here in a mixed batch only if none of its routes changes it.
    routed = {name: tensor for name, tensor in module.routed.items() if context.deltas(tensor)}
    if (tensor := routed.get("weight")) is not None:
        if context.replaces(tensor, foldable=plain and module.is_conv1d == module.transposed):
            like = centre if plain else x
            weight = as_linear(
                context.replacement(tensor, like, layout.mixes[0]), module.transposed
            )
        else:
            deltas = DeltaPlan.of(context, layout, Matrix(tensor, module.transposed), x)
    bias, shifts = centre_of(module, "bias"), None
    if bias is not None and ("bias" in routed or deltas.kept is not None):
        tensor = routed.get("bias")
        biases = [
            context.replacement(tensor, bias, mix) if tensor else bias for mix in layout.mixes
        ]
        if layout.uniform and deltas.kept is None and (plain or weight is not None):
            bias = biases[0]
        else:
            present = bias.float() if deltas.kept is None else deltas.kept * bias
            shifts = layout.by_unit(biases)[:, None].float() - present
    plan = LinearPlan(plain, weight, bias, deltas, shifts)
    context.keep_plan(module, plan)
    return plan


def linear_forward(self: Any, x: Tensor) -> Tensor:
    context = ACTIVE.get()
    if context is None:
        return self.stock_forward(x)
    plain, weight, bias, deltas, shifts = context.plans.get(self) or plan_linear(context, self, x)
    if weight is not None:
        y = linear(x, weight, bias)
    elif plain:
        y = deltas.linear(x, as_linear(self._parameters["weight"], self.is_conv1d), bias)
    else:
        y = deltas.add(self.stock_forward(x), x)
    if shifts is not None and y.numel():
        y = (by_unit(y, shifts) + shifts).to(y.dtype).view(y.shape)
    return y
