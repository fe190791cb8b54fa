"""Measure what each fast path earns alone: python benchmarks/fast_paths.py

A figure is the CPU time of a whole answer without the path, over the time with it, on one thread.
The two answers take turns token by token, so that a busy machine slows both alike, and the median
round counts. The model is that of synthetic.py.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from synthetic import random_model
from tabulate import tabulate
from transformers import DynamicCache

from mediator_hf import kernels
from mediator_hf.kernels import backend, cpu
from mediator_hf.runtime import products, route_context, routed_layers
from mediator_hf.runtime.routes import resolve_route

PROMPT_TOKENS, NEW_TOKENS = 32, 24
MIXED = [{"light": 0.6, "light3": 0.4}, "light", "light2", "light3"]
# A switch takes the model, and turns something off while the context that it returns is entered.
Switch = Callable[[Any], AbstractContextManager[Any]]


class Case(NamedTuple):
    """One row of the table. A list of routes is repeated to fill the batch."""

    path: str
    without: Switch
    route: str | list[Any]
    batches: tuple[int, ...] = (1, 8)
    fold_cache: int = 0
    # Both answers do without these.
    lacks: tuple[Switch, ...] = ()


def replacing(owner: Any, name: str, value: Any) -> Switch:
    return lambda model: patch.object(owner, name, value)


def no_package(model: Any) -> AbstractContextManager[Any]:
    return patch.dict(os.environ, MEDIATOR_KERNELS="0")


def no_folding(model: Any) -> AbstractContextManager[Any]:
    return patch.object(model.config, "fold_cache", 0)


def each_product_apart(layer: Any, experts: list[int], x: torch.Tensor) -> Any:
    return layer.with_products({expert: layer.product(expert, x) for expert in experts}, x.device)


no_kernel = replacing(cpu, "kernel", lambda: None)
no_centre = replacing(cpu, "most_tokens_for_centre", lambda *_: 0)
no_stacking = replacing(kernels, "apply_vectors", lambda *_: None)
no_joining = replacing(backend, "in_torch", each_product_apart)
no_mv = replacing(torch, "mv", lambda matrix, x: (matrix @ x[:, None])[:, 0])
no_int4_matrix = replacing(products, "int4_matrix_works", lambda *_: False)
no_cache = replacing(route_context.DeltaCache, "get", lambda self, delta, key, build: build())
no_unpacked_factors = replacing(products, "LARGEST_UNPACKED_RANK", 0)
always_gathering = replacing(routed_layers, "FEW_TOKENS", 0)
SHIPPED = (no_package,)

CASES = [
    Case("nothing (the noise)", nullcontext, "light"),
    Case("CPU kernel, light expert", no_kernel, "light"),
    Case("CPU kernel, high ranks", no_kernel, "int4"),
    Case("CPU kernel, grids", no_kernel, "grid"),
    Case("the centre's product in the CPU kernel", no_centre, "light"),
    Case("stacked norm weights", no_stacking, MIXED, batches=(8,)),
    Case("folding, sparse deltas", no_folding, "sparse", fold_cache=1),
    Case("no compiler: joined low-rank factors", no_joining, MIXED, lacks=(no_kernel,)),
    Case("shipped: torch's int4 kernel, factors", no_int4_matrix, "int4", lacks=SHIPPED),
    Case("shipped: torch's int4 kernel, grids", no_int4_matrix, "grid", lacks=SHIPPED),
    Case("shipped: product cache", no_cache, "int4", lacks=SHIPPED),
    Case("shipped: unpacked light factors", no_unpacked_factors, "light", lacks=SHIPPED),
    Case("shipped: no gathering of a few tokens", always_gathering, MIXED, (8,), lacks=SHIPPED),
    Case("shipped: sparse matrix times vector", no_mv, "sparse", (1,), lacks=SHIPPED),
]


@torch.no_grad()
def steps(model: Any, request: str | list[Any], batch: int) -> Iterator[float]:
    """Yield the CPU time of each forward pass of one answer. Unlike generate(), it can pause."""
    rows = (request * batch)[:batch] if isinstance(request, list) else request
    context = model.route_context(resolve_route(rows, model.config, batch), generating=True)
    ids = torch.arange(batch * PROMPT_TOKENS).view(batch, -1)
    cache = DynamicCache(config=model.config)
    while True:
        start = time.process_time()
        with route_context.routed_by(context):
            ids = model.backbone(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        yield time.process_time() - start


def ratio(model: Any, case: Case, batch: int, rounds: int) -> str:
    # Each side has its own caches, which a first round fills.
    caches = [route_context.Caches(model.backbone.num_parameters()) for _ in range(2)]
    switches, ratios = [nullcontext, case.without], list[float]()
    model.config.fold_cache = case.fold_cache
    with ExitStack() as machine:
        for lacking in case.lacks:
            machine.enter_context(lacking(model))
        for _ in range(rounds + 1):
            answers, seconds = [steps(model, case.route, batch) for _ in range(2)], [0.0, 0.0]
            for step in range(NEW_TOKENS):
                for side in (0, 1) if (step + len(ratios)) % 2 else (1, 0):
                    model.delta_caches = caches[side]
                    with switches[side](model):
                        seconds[side] += next(answers[side])
            ratios.append(seconds[1] / seconds[0])
    return f"{statistics.median(ratios[1:]):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="time the paths whose names contain this")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    torch.set_num_threads(1)
    columns = {}
    for dtype in ("float32", "bfloat16"):
        torch.manual_seed(0)
        model = random_model(arguments.layers).to(getattr(torch, dtype))
        columns |= {f"{dtype}, batch {batch}": (model, batch) for batch in (1, 8)}
    rows = []
    for case in CASES:
        if arguments.only in case.path:
            figures = [
                ratio(model, case, batch, arguments.rounds) if batch in case.batches else ""
                for model, batch in columns.values()
            ]
            rows.append([case.path, *figures])
    print(tabulate(rows, ["path", *columns], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
