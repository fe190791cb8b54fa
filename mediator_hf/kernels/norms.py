"""Run a norm once for a batch of several routes, where the shipped code runs it once for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]
# It returns the stock forward of a copy of the module that holds the parameters that it is given.
WithParameters = Callable[[dict[str, Any]], Forward]
# These take one weight for all rows, but also run without any.
FUSED_NORMS = (nn.LayerNorm.forward, nn.RMSNorm.forward)


def apply_vectors(
    module: Any,
    with_parameters: WithParameters,
    parameters: list[dict[str, Any]],
    layout: Any,
    x: Tensor,
    token_axis: int | None,
) -> Forward | None:
    """Return a forward with every segment's vectors side by side, if the module broadcasts them.

    `parameters` has those of each blend of `layout`. If the segments are the tokens of packed rows,
    `token_axis` says where those lie in `x`.
    """
    if not isinstance(x, Tensor) or any(each.ndim != 1 for each in parameters[0].values()):
        return None
    if x.ndim == 2 and not x.is_cpu:
        # Some models put all rows' tokens on one axis.
        rows = len(layout), -1, x.shape[1]
        by_row = apply_vectors(module, with_parameters, parameters, layout, x.reshape(rows), None)
        return None if by_row is None else lambda x: by_row(x.reshape(rows)).flatten(0, 1)
    shape = [len(x), *[1] * (x.ndim - 2), -1]
    if len(x) != len(layout):
        if token_axis is None:
            return None
        shape[token_axis] = x.shape[token_axis]
    known = vars(module).setdefault("broadcasts", {})
    if module.site.stock_class.forward in FUSED_NORMS and not x.is_cpu:
        with_parameters = partial(scaled_afterwards, module, with_parameters)
    else:
        if x.ndim not in known:
            known[x.ndim] = broadcasts(with_parameters, parameters[0], x)
        if not known[x.ndim]:
            return None
    by_blend = {name: torch.stack([each[name] for each in parameters]) for name in parameters[0]}

    def side_by_side() -> Forward:
        return with_parameters(
            {name: layout.by_segment(vectors).view(shape) for name, vectors in by_blend.items()}
        )

    # Picking the vectors at every step lets a CUDA graph follow the routes.
    return side_by_side() if x.is_cpu else lambda x: side_by_side()(x)


def scaled_afterwards(
    module: nn.Module, with_parameters: WithParameters, vectors: dict[str, Tensor]
) -> Forward:
    """Return the forward of one of FUSED_NORMS with any vectors, which rounds once more."""
    normalise = with_parameters({"weight": None, "bias": None})
    given: dict[str, Any] = module._parameters | vectors
    if given.get("bias") is None:
        return lambda x: normalise(x) * given["weight"]
    return lambda x: torch.addcmul(given["bias"], normalise(x), given["weight"])


@torch.no_grad()
def broadcasts(with_parameters: WithParameters, vectors: dict[str, Tensor], x: Tensor) -> bool:
    """Try on two made-up rows whether each row may have its own vectors, as in most norms."""
    shape = (2, *[1] * (x.ndim - 2), -1)
    sample = torch.arange(2 * x.shape[-1], device=x.device).sin().to(x.dtype)
    sample = sample.view(shape).expand(2, *[2] * (x.ndim - 2), -1)
    rows = [{name: vector + shift for name, vector in vectors.items()} for shift in (1, 2)]
    both = {name: torch.stack([row[name] for row in rows]).view(shape) for name in vectors}
    try:
        apart = [with_parameters(row)(sample) for row in rows]
        together = with_parameters(both)(sample)
        return all(torch.equal(together[row], apart[row][row]) for row in range(2))
    except (RuntimeError, TypeError, ValueError):
        return False
