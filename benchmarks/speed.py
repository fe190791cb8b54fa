"""Generation time and memory over the plain model's: python benchmarks/speed.py AUTO PAPER

AUTO and PAPER are merges of the mixed pool. Every contender runs once in each round, and a figure
is the median of the rounds' ratios. Routes are fixed, but the router runs and is timed too.
"""

import argparse
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from peft import LoraConfig, get_peft_model
from pools import BASE
from tabulate import tabulate
from transformers import AutoModelForCausalLM

from mediator_hf import MediatorForCausalLM

PROMPT, NEW, LONG_PROMPT = 32, 24, 512
ROUTES = ["math", "chat", {"math": 0.6, "code": 0.4}, {"qa": 0.7, "chat": 0.3}]
ADAPTERS = ["one", "two", "three", "four"]

Contenders = dict[str, Callable[[], Any]]


def prompts(batch: int, length: int) -> torch.Tensor:
    return torch.randint(100, 20_000, (batch, length), generator=torch.Generator().manual_seed(0))


def generate(model: Any, ids: torch.Tensor, new: int = NEW, **options: Any) -> None:
    if "route" in options:
        model.route(ids)
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **lengths, **options)


def ratios(plain: Callable[[], Any], contenders: Contenders, rounds: int) -> dict[str, str]:
    def seconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    for run in (plain, *contenders.values()):
        run()
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        # The plain model runs on both sides of each contender, since a shared machine drifts.
        before = seconds(plain)
        for name, run in contenders.items():
            own, after = seconds(run), seconds(plain)
            found[name].append(2 * own / (before + after))
            before = after
    return {
        name: f"{statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})"
        for name, own in found.items()
    }


def with_adapters(plain: Any) -> Any:
    config = LoraConfig(r=32, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(plain), config, ADAPTERS[0])
    for name in ADAPTERS[1:]:
        model.add_adapter(name, config)
    return model.eval()


def with_experts(model: Any, count: int) -> Any:
    """The same model with more experts: copies of the first, each with its own memory."""
    crowded = copy.deepcopy(model)
    config = crowded.config
    for number in range(count + 1 - len(config.expert_names)):
        crowded.experts.append(copy.deepcopy(model.experts[0]))
        config.expert_names.append(f"copy{number}")
        by_expert = config.deltas, config.end_tokens, config.unknown_tokens
        for field in (*by_expert, config.prompt_forms, config.expert_sampling):
            field.append(field[0])
    return crowded


def times(auto_path: Path, paper_path: Path, dtype: str, rounds: int) -> dict[str, str]:
    plain = AutoModelForCausalLM.from_pretrained(BASE, dtype=dtype)
    load = partial(MediatorForCausalLM.from_pretrained, dtype=dtype)
    auto, paper, folding = load(auto_path), load(paper_path), load(auto_path, fold_cache=2)
    # A model of its own, or the two experts would push each other's kernels out of the cache.
    chatting = load(auto_path)
    peft, crowded = with_adapters(plain), with_experts(auto, 32)
    separate = [copy.deepcopy(plain) for _ in ADAPTERS]
    one, eight, long = prompts(1, PROMPT), prompts(8, PROMPT), prompts(1, LONG_PROMPT)
    single: Contenders = {
        "batch 1, a light expert": partial(generate, auto, one, route="math"),
        "batch 1, a light expert among 32": partial(generate, crowded, one, route="math"),
        "batch 1, the chat expert": partial(generate, chatting, one, route="chat"),
        "batch 1, a light expert, folded": partial(generate, folding, one, route="math"),
        "batch 1, the chat expert, folded": partial(generate, folding, one, route="chat"),
        "batch 1, paper, a blend of two": partial(generate, paper, one, route=ROUTES[2]),
        "batch 1, PEFT": partial(generate, peft, one),
    }
    batched: Contenders = {
        "batch 8, four routes": partial(generate, auto, eight, route=ROUTES * 2),
        "batch 8, paper, four routes": partial(generate, paper, eight, route=ROUTES * 2),
        "batch 8, PEFT, four adapters": partial(generate, peft, eight, adapter_names=ADAPTERS * 2),
        "batch 8, four separate models": lambda: list(map(generate, separate, eight.chunk(4))),
    }
    first_token: Contenders = {
        "first token, a light expert": partial(generate, auto, long, 1, route="math"),
        "first token, PEFT": partial(generate, peft, long, 1),
    }
    results = ratios(partial(generate, plain, one), single, rounds)
    results |= ratios(partial(generate, plain, eight), batched, max(1, rounds // 2))
    results |= ratios(partial(generate, plain, long, 1), first_token, rounds)
    with torch.no_grad():
        routing: Contenders = {"the router, over a forward pass": partial(auto.route, one)}
        return results | ratios(partial(plain, one, logits_to_keep=1), routing, 4 * rounds)


def print_resident_bytes(source: str, dtype: str) -> None:
    """In a fresh process: before loading, and after using every expert."""
    before = psutil.Process().memory_info().rss
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    routes = [{"route": name} for name in getattr(model.config, "expert_names", ())]
    for options in routes or [{}]:
        generate(model, prompts(1, PROMPT), 3, **options)
    print(before, psutil.Process().memory_info().rss)


def memory(auto_path: Path, paper_path: Path, dtype: str) -> dict[str, str]:
    def resident(source: Any) -> list[int]:
        code = f"import speed, sys; speed.print_resident_bytes(sys.argv[1], {dtype!r})"
        command = [sys.executable, "-c", code, str(source)]
        printed = subprocess.check_output(command, cwd=Path(__file__).parent)
        return list(map(int, printed.split()))

    idle, plain = resident(BASE)
    results = {}
    for recipe, path in (("auto", auto_path), ("paper", paper_path)):
        own_idle, own = resident(path.resolve())
        results[f"resident memory, {recipe}"] = f"{own / plain:.2f}"
        results[f"the same less imports, {recipe}"] = f"{(own - own_idle) / (plain - idle):.2f}"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("auto", type=Path)
    parser.add_argument("paper", type=Path)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for dtype in arguments.dtypes:
        results = times(arguments.auto, arguments.paper, dtype, arguments.rounds)
        results |= memory(arguments.auto, arguments.paper, dtype)
        table = tabulate(results.items(), ["case", dtype], "github", disable_numparse=True)
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
