"""Choose the fastest way to run a linear layer: folded, in the CPU kernel, or through Triton.

Each `layer` here is a DeltaLayer of runtime/routed_layers.py, and `x` is its first input.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import cpu, gpu, table
from .folding import folded
from .slot_routes import SlotRoutes

Forward = Callable[[Tensor], Tensor]


def apply_deltas(layer: Any, x: Tensor) -> Forward | None:
    """Return the layer's forward, or None to leave it to the shipped code."""
    context = layer.context
    if context.learning:
        return None
    if context.config.fold_cache and layer.deltas and (forward := folded(layer)) is not None:
        return layer.shifted(forward)
    if not context.config.fast_kernels:
        return None
    if not torch.is_grad_enabled():
        if cpu.kernel_takes(x):
            return layer.shifted(in_cpu_kernel(layer, x))
        if gpu.kernel_takes(x) and (forward := in_gpu_kernel(layer, x)) is not None:
            return forward
    return layer.shifted(in_torch(layer, list(layer.deltas), x))


def apply_lookup(layer: Any, plain: Forward) -> Forward | None:
    """Return an embedding's forward on ids [segments, tokens], or None to leave it to `plain`."""
    context, centre = layer.context, layer.weight
    if context.learning or torch.is_grad_enabled() or not context.config.fast_kernels:
        return None
    if not gpu.kernel_takes(centre.detach()):
        return None
    if (bank := gpu_bank(layer, centre.shape[1], len(centre), centre.device)) is None:
        return None
    routes = slot_routes(layer, centre.device)

    def forward(ids: Tensor) -> Tensor:
        flat = ids.to(centre.device).contiguous().view(-1)
        try:
            return bank.add_rows(nn.functional.embedding(flat, centre), flat, routes)
        except gpu.LaunchError:
            return plain(ids)

    return forward


def kept_bytes(delta: Any, like: Tensor) -> int | None:
    """Return the most memory that a kernel keeps beside a delta, which may be on the meta device.

    Return None if inputs with the dtype and device of `like` are left to the shipped product.
    """
    if gpu.kernel_takes(like):
        return table.kept_bytes(delta)
    return cpu.kept_bytes(delta) if cpu.kernel_takes(like) else None


def in_cpu_kernel(layer: Any, x: Tensor) -> Forward:
    """Return a forward in which the kernel applies every delta that it can read."""
    structs, others, transposed = {}, [], layer.transposed
    for expert, delta in layer.deltas.items():
        describe = functools.partial(cpu.described, delta, transposed)
        if (struct := layer.context.caches.views.get(delta, ("cpu", transposed), describe)) is None:
            others.append(expert)
        else:
            structs[expert] = struct
    if not structs:
        return in_torch(layer, others, x)
    inputs, outputs = (delta.height, delta.width) if transposed else (delta.width, delta.height)
    kernel = cpu.KernelLayer(list(structs.values()), inputs, outputs, transposed)
    coefficients = layer.layout.coefficients(layer.layer, list(structs))
    weight, bias = layer.weight, layer.bias
    if weight is not None and not others:
        return lambda x: kernel.linear(x, weight, bias, coefficients)
    rest = in_torch(layer, others, x)
    return lambda x: kernel.add(rest(x), x, coefficients)


def in_gpu_kernel(layer: Any, x: Tensor) -> Forward | None:
    """Return a forward that adds two launches to the centre's, if Triton can read every delta."""
    inputs, delta = x.shape[-1], next(iter(layer.deltas.values()), None)
    if delta is None:
        outputs = layer.shifts.shape[1]
    else:
        inputs, outputs = (delta.height, delta.width)[:: 1 if layer.transposed else -1]
    if (bank := gpu_bank(layer, inputs, outputs, x.device)) is None:
        return None
    routes = slot_routes(layer, x.device)

    def forward(x: Tensor) -> Tensor:
        y, rows = layer.centre(x).contiguous(), x.reshape(-1, inputs)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        try:
            bank.add(y.view(-1, outputs), rows, routes, layer.bias, layer.shifts)
        except gpu.LaunchError:
            return layer.shifted(in_torch(layer, list(layer.deltas), x))(x)
        return y

    return forward


def gpu_bank(layer: Any, inputs: int, outputs: int, device: torch.device) -> gpu.GpuBank | None:
    """Return the layer's deltas in a bank that has a slot for each expert of the call."""
    context, transposed = layer.context, layer.transposed
    revisions = tuple((expert, delta.revision) for expert, delta in layer.deltas.items())
    key = inputs, outputs, transposed, device, revisions
    if key not in context.banks:
        entries = {}
        for expert, delta in layer.deltas.items():
            describe = functools.partial(table.described, delta, transposed, device)
            cache = context.products[expert]
            if (entry := cache.get(delta, ("gpu", transposed, device), describe)) is None:
                return None
            entries[expert] = entry
        by_slot = [entries.get(expert) for expert in context.chosen]
        context.banks[key] = gpu.GpuBank(by_slot, inputs, outputs, transposed, device)
    return context.banks[key]


def slot_routes(layer: Any, device: torch.device) -> SlotRoutes:
    """Return the routes in a layer. Those of all layers are sent to the device at once."""
    layout = layer.layout

    def send() -> list[SlotRoutes]:
        slot_of = {expert: slot for slot, expert in enumerate(layer.context.chosen)}
        blends = [blend.coefficients for blend in layout.blends]
        terms = max(map(len, blends))
        layers = max(len(by_layer) for blend in blends for by_layer in blend.values())
        slots, coefficients = [], []
        for blend in blends:
            spare = terms - len(blend)
            slots.append([slot_of[expert] for expert in blend] + [0] * spare)
            coefficients.append([*blend.values(), *[(0.0,) * layers] * spare])
        by_layer = torch.tensor(coefficients, dtype=torch.float32, device="cpu").permute(2, 0, 1)
        by_layer = by_layer.contiguous().to(device, non_blocking=True)
        sent = torch.tensor(slots, device="cpu").to(device, non_blocking=True)
        return [SlotRoutes(layout.index_on(device), sent, each) for each in by_layer]

    routes = layout.once(send, 0, "slot routes", device)
    return routes[layer.layer % len(routes)]


def in_torch(layer: Any, experts: list[int], x: Tensor) -> Forward:
    """Return a forward that applies some experts' deltas with torch's operations."""
    products = {expert: layer.product(expert, x) for expert in experts}
    factors = {expert: product.factors for expert, product in products.items() if product.factors}
    # Autocast leaves operations in place alone, and their dtypes would then not match.
    if not factors or torch.is_autocast_enabled(x.device.type):
        return layer.with_products(products, x.device)
    others = {expert: product for expert, product in products.items() if expert not in factors}
    return with_joined_factors(layer, layer.with_products(others, x.device), factors)


def with_joined_factors(
    layer: Any, rest: Forward, factors: dict[int, tuple[Tensor, Tensor]]
) -> Forward:
    """Return `rest` plus all the low-rank deltas, in two products for any mix of routes."""
    downs, ups = zip(*factors.values(), strict=True)
    down, up = downs[0], ups[0]
    if len(factors) > 1:
        down, up = torch.cat([each.T for each in downs]).T, torch.cat(ups)
    columns = [
        layer.layout.weights(layer.layer, expert, up.device).coefficients.expand(-1, len(each))
        for expert, each in zip(factors, ups, strict=True)
    ]
    # Each component has its expert's coefficient: [segments, 1, total rank].
    coefficients = torch.cat(columns, dim=1)[:, None].to(up.dtype)

    def forward(x: Tensor) -> Tensor:
        y = rest(x).contiguous()
        if not y.numel():
            return y
        # A quantiser's autograd function may have returned a view, which must not be changed.
        y = y.clone() if y.requires_grad else y
        inner = x.reshape(-1, x.shape[-1]).to(down.dtype).mm(down)
        inner.view(len(coefficients), -1, len(up)).mul_(coefficients)
        if y.dtype == up.dtype:
            y.view(len(inner), -1).addmm_(inner, up)
        else:
            y.view(len(inner), -1).add_(inner.mm(up))
        return y

    return forward


class PackedLinear(nn.Module):
    """A linear layer of the router's encoder, which needs no unpacked copy of its weight."""

    def __init__(self, multiply: Forward) -> None:
        super().__init__()
        self.multiply = multiply

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x)


def packed_linear(module: nn.Module, packed: Any) -> nn.Module | None:
    """Return a layer that replaces `module`, whose weight is a PackedTensor, if the kernel can."""
    if type(module) is not nn.Linear or packed.bits > 8 or module.weight.shape != packed.shape:
        return None
    places = packed.places.cpu()
    corrections = packed.outliers.float().cpu() - packed.rows(...).take(places.long())
    codes, bits = packed.codes, packed.bits
    if bits == 3:
        # The kernel has no such width, but these levels are the middle eight of its 4-bit ones.
        wider = nn.functional.pad(packed.unpacked_codes(...) + 4, (0, packed.shape[1] % 2))
        low, high = wider.chunk(2, dim=1)
        codes, bits = low + 16 * high, 4
    stored = codes, bits, packed.shape[1], packed.steps
    multiply = cpu.packed_linear(*stored, places, corrections, module.bias, packed.may_unpack)
    return None if multiply is None else PackedLinear(multiply)
