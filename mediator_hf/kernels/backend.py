"""Choose the fastest way to run a linear layer: folded, in the CPU kernel, or through Triton.

Each `layer` here is a DeltaLayer of runtime/routed_layers.py, and `x` is its first input.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import cpu, gpu
from .folding import folded

Forward = Callable[[Tensor], Tensor]


def apply_deltas(layer: Any, x: Tensor) -> Forward | None:
    """Return the layer's forward, or None to leave it to the shipped code."""
    context = layer.context
    if context.learning:
        return None
    if context.config.fold_cache and (forward := folded(layer)) is not None:
        return forward
    if not context.config.fast_kernels:
        return None
    if not torch.is_grad_enabled() and cpu.kernel_takes(x):
        return in_cpu_kernel(layer, x)
    return in_torch(layer, list(layer.deltas), x)


def kept_bytes(delta: Any, like: Tensor) -> int | None:
    """Return the most memory that a kernel keeps beside a delta, which may be on the meta device.

    Return None if inputs with the dtype and device of `like` are left to the shipped product.
    """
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


def in_torch(layer: Any, experts: list[int], x: Tensor) -> Forward:
    """Return a forward that applies some experts' deltas with torch's operations and Triton."""
    products = {expert: product_of(layer, expert, x) for expert in experts}
    factors = {expert: product.factors for expert, product in products.items() if product.factors}
    # Autocast leaves operations in place alone, and their dtypes would then not match.
    if not factors or torch.is_autocast_enabled(x.device.type):
        return layer.with_products(products, x.device)
    others = {expert: product for expert, product in products.items() if expert not in factors}
    return with_joined_factors(layer, layer.with_products(others, x.device), factors)


def product_of(layer: Any, expert: int, x: Tensor) -> Any:
    """Return the shipped code's product of one delta, sped up by Triton where that applies."""
    context, delta = layer.context, layer.deltas[expert]
    writing = context.generating or context.tokens == 1
    if not writing or not gpu.kernel_takes(x):
        return layer.product(expert, x)
    # The plain product has fetched the packed delta, so both share one copy on the device.
    plain = layer.product(expert, x, exact=True)
    if plain.packed is None:
        return plain
    build = functools.partial(gpu.packed_product, plain.packed, layer.transposed, x.device)
    packed = context.products[expert].get(delta, ("gpu", layer.transposed, x.device), build)
    if packed is None:
        return plain
    return plain._replace(multiply=lambda x: plain.multiply(x) if (y := packed(x)) is None else y)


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
    # The shipped code of format 2 has no such attribute.
    may_unpack = getattr(packed, "may_unpack", False)
    multiply = cpu.packed_linear(*stored, places, corrections, module.bias, may_unpack)
    return None if multiply is None else PackedLinear(multiply)
