"""Count what one decoded token would ask of a GPU: python benchmarks/launches.py

The model is a narrow Llama of 32 layers in bfloat16, and every expert changes all its tensors. It
runs on the tests' simulated device, which counts as a launch each operation that is not a view or
an allocation, and as a sync each one for which cuda makes the host wait. Triton's launches are
counted and not run. Nothing is timed.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from synthetic import random_model
from tabulate import tabulate
from transformers import DynamicCache

from mediator_hf.kernels import gpu
from mediator_hf.runtime import routed_layers
from mediator_hf.runtime.route_context import RouteContext
from mediator_hf.runtime.routes import Route, resolve_route

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import simulated_device

ROWS = 8
FOUR_ROUTES = ["light", "int4", "grid", {"light2": 0.6, "grid": 0.4}]


def step(model: Any, context: RouteContext | None, cache: DynamicCache) -> Counter[str]:
    """Decode one token for each row, and return what the device counted."""
    ids = torch.arange(ROWS)[:, None].to(model.device)
    simulated_device.counts.clear()
    with model.running(context):
        model.backbone(ids, past_key_values=cache)
    return simulated_device.counts.copy()


def third_step(model: Any, route: Route | None, then: Route | None = None) -> Counter[str]:
    """Count the step after two on `route`. It follows the route `then`, if that is given."""
    cache = DynamicCache(config=model.config)
    context = None if route is None else model.route_context(route, generating=True)
    for _ in range(2):
        step(model, context, cache)
    if context is not None and then is not None:
        context.set_routes(then)
    return step(model, context, cache)


def cases(config: Any) -> dict[str, tuple[Route, ...]]:
    def batch(*requests: Any) -> Route:
        return resolve_route([*requests] * (ROWS // len(requests)), config, ROWS)

    names, four = config.expert_names, batch(*FOUR_ROUTES)
    newcomer = batch({"light3": 0.7, "int4": 0.3}, *FOUR_ROUTES[1:])
    mixes = torch.rand(ROWS, config.num_hidden_layers + 1, len(names))
    return {
        "factors up to rank 40": (batch("light"),),
        "4-bit factors above rank 40": (batch("int4"),),
        "grids": (batch("grid"),),
        "four routes": (four,),
        "eight mixes by layer of eight experts": (Route(names, mixes, [0] * ROWS),),
        "four routes, just after the rows change": (four, batch(*FOUR_ROUTES[::-1])),
        "four routes, just after a new blend and expert join": (four, newcomer),
    }


@torch.no_grad()
def main() -> None:
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    simulated_device.install()
    simulated_device.DeviceTensor.is_cuda = True
    # It takes any subclass of Tensor for a quantiser's.
    routed_layers.type = simulated_device.real_type
    torch.manual_seed(0)
    model = random_model(size="narrow").bfloat16().to(simulated_device.NAME)
    plain, rows = third_step(model, None), []
    for name, routes in cases(model.config).items():
        row: list[Any] = [name]
        for kernels in (simulated_device.triton_kernels(), None):
            if kernels is None and name.startswith("eight"):
                # The device has no sparse products.
                continue
            with patch.object(gpu, "triton_kernels", lambda kernels=kernels: kernels):
                # An expert's first use prepares it, as loading does.
                step(
                    model, model.route_context(routes[-1], True), DynamicCache(config=model.config)
                )
                counted = third_step(model, *routes)
            row += [counted["launches"], counted["syncs"] - plain["syncs"]]
        rows.append(row)
    headers = "route", "launches", "added syncs", "launches without Triton", "added syncs"
    print(
        tabulate(
            [["plain model", *[plain["launches"], 0] * 2], *rows], headers, "github", intfmt=","
        )
    )


if __name__ == "__main__":
    main()
