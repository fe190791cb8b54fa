"""What each of the runtime's fast paths earns alone: python benchmarks/fast_paths.py

A figure is the CPU time of a whole answer without the path, over the time with it, on one thread.
The two answers take turns token by token, so that a busy machine slows both alike, and the median
round counts. The model is that of synthetic.py.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from synthetic import random_model
from transformers import DynamicCache

from mediator_hf.runtime import cpu_kernel, deltas, route_context, routed_general, routed_linear
from mediator_hf.runtime.deltas import Grid
from mediator_hf.runtime.experts import CacheEntry, Experts, LruCache
from mediator_hf.runtime.routes import resolve_route

PROMPT, NEW = 32, 24
MIXED = [{"light": 0.6, "light3": 0.4}, "light", "light2", "light3"]


class Case(NamedTuple):
    """`without(model)` switches the path off while it is entered. A list of routes is cycled."""

    path: str
    without: Callable[[Any], AbstractContextManager[Any]]
    route: str | list[Any]
    batches: tuple[int, ...] = (1, 8)
    fold_cache: int = 0
    # What the machine lacks on both sides.
    lacks: tuple[Callable[[Any], AbstractContextManager[Any]], ...] = ()


def replacing(owner: Any, name: str, value: Any) -> Callable[[Any], AbstractContextManager[Any]]:
    return lambda model: patch.object(owner, name, value, create=True)


def unfused(products: Any, x: torch.Tensor) -> list[Any]:
    return [routed_linear.expert_term(product, gate) for product, gate in products]


def plain_grid_product(self: Grid, transposed: bool, like: torch.Tensor) -> Any:
    inputs, outputs = self.sides(transposed, like.device)
    levels = partial(deltas.levels, self.codes, self.size, self.width)
    return lambda x: ((x * inputs) @ levels().T).mul_(outputs)


def uncached(self: Experts, experts: list[int], dtype: torch.dtype) -> dict[int, CacheEntry]:
    return {expert: CacheEntry(0) for expert in experts}


def no_folding(model: Any) -> AbstractContextManager[Any]:
    return patch.object(model.config, "fold_cache", 0)


no_kernel = replacing(cpu_kernel, "kernel", lambda: None)
no_centre = replacing(routed_linear, "FEW_TOKENS", 0)
no_int4_matrix = replacing(deltas, "int4_matrix_works", lambda: False)
no_cache = replacing(Experts, "cached_products", uncached)
no_plain_factors = replacing(deltas, "LARGEST_PLAIN_RANK", 0)
no_fusing = replacing(routed_linear, "weight_terms", unfused)
no_stacking = replacing(routed_general, "broadcasts", lambda *arguments: False)
no_shared_gate = replacing(route_context.Gate, "same", property(lambda _: False, lambda *_: None))
no_mv = replacing(torch, "mv", lambda matrix, x: (matrix @ x[:, None])[:, 0])
no_unshifted = replacing(Grid, "product", plain_grid_product)

NO_COMPILER, NO_KERNELS = (no_kernel,), (no_kernel, no_int4_matrix)

CASES = [
    Case("nothing (the noise)", nullcontext, "light"),
    Case("CPU kernel, light expert", no_kernel, "light"),
    Case("CPU kernel, high ranks", no_kernel, "int4"),
    Case("CPU kernel, grids", no_kernel, "grid"),
    Case("the centre's product in the CPU kernel", no_centre, "light"),
    Case("stacked norm weights", no_stacking, MIXED, batches=(8,)),
    Case("sparse matrix times vector", no_mv, "sparse", batches=(1,)),
    Case("folding, sparse deltas", no_folding, "sparse", fold_cache=1),
    Case("no compiler: torch's int4 kernel, factors", no_int4_matrix, "int4", lacks=NO_COMPILER),
    Case("no compiler: torch's int4 kernel, grids", no_int4_matrix, "grid", lacks=NO_COMPILER),
    Case("no compiler: product cache", no_cache, "int4", lacks=NO_COMPILER),
    Case("no compiler: fused low-rank products", no_fusing, MIXED, lacks=NO_COMPILER),
    Case("no compiler: one gate for the batch", no_shared_gate, "int4", lacks=NO_COMPILER),
    Case("no kernel at all: unpacked light factors", no_plain_factors, "light", lacks=NO_KERNELS),
    Case("no kernel at all: unshifted grid planes", no_unshifted, "grid", lacks=NO_KERNELS),
]


@torch.no_grad()
def steps(model: Any, route: str | list[Any], batch: int) -> Iterator[float]:
    """The CPU time of each forward pass of one answer. Unlike generate(), it can be paused."""
    rows = (route * batch)[:batch] if isinstance(route, list) else route
    resolved = resolve_route(rows, model.config, batch)
    context = model.route_context(resolved, generating=True)
    ids, cache = torch.arange(batch * PROMPT).view(batch, -1), DynamicCache(config=model.config)
    while True:
        start = time.process_time()
        with route_context.routed_by(context):
            ids = model.backbone(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        yield time.process_time() - start


def ratio(model: Any, case: Case, batch: int, rounds: int) -> str:
    # Each side has its own cache of products, which a first round fills.
    sides: list[tuple[Any, LruCache]] = [(nullcontext, LruCache()), (case.without, LruCache())]
    ratios: list[float] = []
    model.config.fold_cache = case.fold_cache
    with ExitStack() as machine:
        for lacking in case.lacks:
            machine.enter_context(lacking(model))
        for _ in range(rounds + 1):
            calls, seconds = [steps(model, case.route, batch) for _ in sides], [0.0, 0.0]
            for step in range(NEW):
                for side in (0, 1) if (step + len(ratios)) % 2 else (1, 0):
                    switch, model.experts.products = sides[side]
                    with switch(model):
                        seconds[side] += next(calls[side])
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
    columns, models = [], []
    for dtype in ("float32", "bfloat16"):
        torch.manual_seed(0)
        models.append(random_model(arguments.layers).to(getattr(torch, dtype)))
        columns += [f"{dtype}, batch 1", f"{dtype}, batch 8"]
    print("| path | " + " | ".join(columns) + " |\n|---|" + "--:|" * len(columns))
    for case in (case for case in CASES if arguments.only in case.path):
        figures = [
            ratio(model, case, batch, arguments.rounds) if batch in case.batches else ""
            for model in models
            for batch in (1, 8)
        ]
        print(f"| {case.path} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
