"""What each of the runtime's fast paths earns alone: python benchmarks/fast_paths.py

A figure is the CPU time of a whole answer without the path, over the time with it, on one thread.
The two answers take turns token by token, so that a busy machine slows both alike, and the median
round counts. The model has SmolLM2-135M's widths and random weights. Its vocabulary shrinks with
its depth, so that the head keeps its share of the work.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from pools import BASE
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from mediator_hf import MediatorConfig, MediatorForCausalLM
from mediator_hf.compression.encoders.sparse import pack_sparse
from mediator_hf.runtime import deltas, route_context, routed_modules
from mediator_hf.runtime.deltas import Delta, Grid
from mediator_hf.runtime.experts import CacheEntry, Experts, LruCache
from mediator_hf.runtime.routes import resolve_route

PROMPT, NEW = 32, 24
# Each expert's matrices take these encodings in turn. Its norms are stored whole.
EXPERTS = {
    "light": ["int4:8:float32", "int4:16:float32", "int4:30:float32"],
    "light2": ["int4:24:float32", "int4:12:float32"],
    "light3": ["int4:10:float32", "int4:20:float32"],
    "int4": ["int4:100:float32", "int4:150:float32", "int4:190:float32"],
    "grid": ["grid:1:bfloat16", "grid:2:bfloat16"],
    "sparse": ["sparse"],
}
SPARSE_DENSITY = 0.14
MIXED = [{"light": 0.6, "light3": 0.4}, "light", "light2", "light3"]


def random_delta(spec: str, shape: torch.Size) -> Delta:
    if spec == "sparse":
        kept = torch.rand(shape) < SPARSE_DENSITY
        return pack_sparse(1e-3 * torch.randn(shape), kept, torch.bfloat16)
    delta = Delta.from_spec(spec, shape)
    for name, buffer in delta.named_buffers():
        if buffer.is_floating_point():
            buffer.fill_(1.0 if len(shape) == 1 else 1e-5)
        else:
            buffer.random_(16 if name == "exponents" else 256)
    return delta


def random_model(layers: int) -> MediatorForCausalLM:
    stock = AutoConfig.from_pretrained(BASE)
    stock.vocab_size = stock.vocab_size * layers // stock.num_hidden_layers // 64 * 64
    stock.num_hidden_layers = layers
    shapes = {n: p.shape for n, p in AutoModelForCausalLM.from_config(stock).named_parameters()}
    by_expert = [
        [
            random_delta(specs[index % len(specs)] if len(shape) > 1 else "whole:0:float32", shape)
            for index, shape in enumerate(shapes.values())
        ]
        for specs in EXPERTS.values()
    ]
    config = MediatorConfig(
        text_config=stock,
        expert_names=list(EXPERTS),
        fallback="light",
        tensor_names=list(shapes),
        deltas=[[delta.spec for delta in own] for own in by_expert],
        end_tokens=[[] for _ in EXPERTS],
        unknown_tokens=[[] for _ in EXPERTS],
    )
    model = MediatorForCausalLM(config).eval()
    for held, own in zip(model.experts, by_expert, strict=True):
        held.update({str(index): delta for index, delta in enumerate(own)})
    return model


class Case(NamedTuple):
    """`without(model)` switches the path off while it is entered. A list of routes is cycled."""

    path: str
    without: Callable[[Any], AbstractContextManager[Any]]
    route: str | list[Any]
    batches: tuple[int, ...] = (1, 8)
    fold_cache: int = 0
    has_kernel: bool = True


def replacing(owner: Any, name: str, value: Any) -> Callable[[Any], AbstractContextManager[Any]]:
    return lambda model: patch.object(owner, name, value, create=True)


def unfused(products: Any, x: torch.Tensor) -> list[Any]:
    return [route_context.expert_term(product, gate) for product, gate in products]


def plain_grid_product(self: Grid, transposed: bool, like: torch.Tensor) -> Any:
    inputs, outputs = self.sides(transposed, like.device)
    levels = partial(deltas.levels, self.codes, self.size, self.width)
    return lambda x, centre: ((x * inputs) @ levels().T).mul_(outputs)


def uncached(self: Experts, experts: list[int], dtype: torch.dtype) -> dict[int, CacheEntry]:
    return {expert: CacheEntry(0) for expert in experts}


def no_folding(model: Any) -> AbstractContextManager[Any]:
    return patch.object(model.config, "fold_cache", 0)


no_kernel = replacing(deltas, "kernel_works", lambda: False)
no_cache = replacing(Experts, "cached_products", uncached)
no_plain_factors = replacing(deltas, "LARGEST_PLAIN_RANK", 0)
no_fusing = replacing(route_context, "weight_terms", unfused)
no_stacking = replacing(routed_modules, "stacked_vectors", lambda *arguments: None)
no_shared_gate = replacing(route_context.Gate, "same", property(lambda _: False, lambda *_: None))
no_mv = replacing(torch, "mv", lambda matrix, x: (matrix @ x[:, None])[:, 0])
no_unshifted = replacing(Grid, "product", plain_grid_product)

CASES = [
    Case("nothing (the noise)", nullcontext, "light"),
    Case("int4 kernel, factors", no_kernel, "int4"),
    Case("int4 kernel, grids", no_kernel, "grid"),
    Case("product cache, light expert", no_cache, "light"),
    Case("product cache, chat expert", no_cache, "int4"),
    Case("unpacked light factors, against the kernel", no_plain_factors, "light"),
    Case("unpacked light factors, with no kernel", no_plain_factors, "light", has_kernel=False),
    Case("fused low-rank products", no_fusing, MIXED),
    Case("one gate for the whole batch", no_shared_gate, "int4"),
    Case("stacked norm weights", no_stacking, MIXED, batches=(8,)),
    Case("sparse matrix times vector", no_mv, "sparse", batches=(1,)),
    Case("unshifted grid planes, with no kernel", no_unshifted, "grid", has_kernel=False),
    Case("folding, light expert", no_folding, "light", fold_cache=1),
    Case("folding, chat expert", no_folding, "int4", fold_cache=1),
]


@torch.no_grad()
def steps(model: Any, route: str | list[Any], batch: int) -> Iterator[float]:
    """The CPU time of each forward pass of one answer. Unlike generate(), it can be paused."""
    rows = (route * batch)[:batch] if isinstance(route, list) else route
    weights = resolve_route(rows, list(EXPERTS), batch).weights
    context = route_context.RouteContext(model.config, model.experts, weights, model.dtype, True)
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
    with nullcontext() if case.has_kernel else no_kernel(model):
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
