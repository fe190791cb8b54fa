"""Generation time and memory over the plain model's: python benchmarks/speed.py AUTO

AUTO is a merge of the mixed pool. Every contender runs once in each round, and a figure is the
median of the rounds' ratios. Routes are fixed, but the router runs and is timed too.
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
from unittest.mock import patch

import psutil
import torch
from peft import LoraConfig, get_peft_model
from pools import BASE
from synthetic import random_model
from tabulate import tabulate
from transformers import AutoModelForCausalLM

from mediator_hf.runtime import cpu_kernel, routed_linear, sentence_encoder

PROMPT, NEW, LONG_PROMPT = 32, 24, 512
LARGE_BASE = "HuggingFaceTB/SmolLM2-1.7B"
ROUTES = ["math", "chat", {"math": 0.6, "code": 0.4}, {"qa": 0.7, "chat": 0.3}]
ADAPTERS = ["one", "two", "three", "four"]

Contenders = dict[str, Callable[[], Any]]


def prompts(batch: int, length: int) -> torch.Tensor:
    return torch.randint(100, 20_000, (batch, length), generator=torch.Generator().manual_seed(0))


def generate(model: Any, ids: torch.Tensor, new: int = NEW, **options: Any) -> None:
    ids = ids.to(model.device)
    if "route" in options and model.router:
        model.route(ids)
    lengths = {"max_new_tokens": new, "min_new_tokens": new}
    # Reading the tokens waits for a GPU to finish.
    model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), **lengths, **options
    ).tolist()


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


def without(owner: Any, name: str, value: Any, run: Callable[[], Any]) -> Callable[[], Any]:
    return patch.object(owner, name, value)(lambda: run())


def kernel_variants(case: str, run: Callable[[], Any], device: str) -> Contenders:
    """The CPU kernel also speeds the centre up, which would hide what the deltas cost."""
    if device != "cpu":
        return {case: run}
    return {
        case: run,
        f"{case}, the centre left to torch": without(routed_linear, "FEW_TOKENS", 0, run),
    }


def without_compiler(case: str, run: Callable[[], Any], device: str) -> Contenders:
    if device != "cpu":
        return {}
    for module in (cpu_kernel, sentence_encoder):
        run = without(module, "kernel", lambda: None, run)
    return {f"{case}, with no compiler": run}


def pool_times(arguments: argparse.Namespace, dtype: str) -> dict[str, str]:
    rounds, device = arguments.rounds, arguments.device
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=dtype, device_map=device)
    plain, auto = load(BASE), load(arguments.auto)
    one, eight, long = prompts(1, PROMPT), prompts(8, PROMPT), prompts(1, LONG_PROMPT)
    single: Contenders = {}
    batched: Contenders = {}
    first_token: Contenders = {}
    for contenders, case, ids, new, route in (
        (single, "a light expert", one, NEW, "math"),
        (single, "the chat expert", one, NEW, "chat"),
        (batched, "batch of 8", eight, NEW, ROUTES * 2),
        (first_token, "first token, a light expert", long, 1, "math"),
        (first_token, "first token, the chat expert", long, 1, "chat"),
    ):
        run = partial(generate, auto, ids, new, route=route)
        contenders |= kernel_variants(case, run, device) if new > 1 else {case: run}
        if route == "chat" and new == 1 and arguments.peers and device == "cpu":
            contenders[f"{case}, never unpacked"] = without(
                routed_linear, "MANY_TOKENS", 10**9, run
            )
        if arguments.peers:
            # A model of its own, or experts would push each other's products out of the cache.
            own = partial(generate, load(arguments.auto), ids, new, route=route)
            contenders |= without_compiler(case, own, device)
    if arguments.beside:
        other, name = load(arguments.beside), arguments.beside.name
        for expert in ("math", "chat"):
            single[f"{name}, {expert}"] = partial(generate, other, one, route=expert)
        batched[f"batch of 8, {name}"] = partial(generate, other, eight, route=ROUTES * 2)
    if arguments.paper:
        paper = load(arguments.paper)
        single["paper, a blend of two"] = partial(generate, paper, one, route=ROUTES[2])
        batched["batch of 8, paper"] = partial(generate, paper, eight, route=ROUTES * 2)
    if arguments.peers:
        peft, separate = with_adapters(plain), [copy.deepcopy(plain) for _ in ADAPTERS]
        crowded = with_experts(auto, 32)
        single["a light expert among 32"] = partial(generate, crowded, one, route="math")
        single["PEFT"] = partial(generate, peft, one)
        batched["batch of 8, PEFT"] = partial(generate, peft, eight, adapter_names=ADAPTERS * 2)
        batched["batch of 8, four models"] = lambda: list(map(generate, separate, eight.chunk(4)))
        first_token["first token, PEFT"] = partial(generate, peft, long, 1)
    results = ratios(partial(generate, plain, one), single, rounds)
    results |= ratios(partial(generate, plain, eight), batched, rounds)
    results |= ratios(partial(generate, plain, long, 1), first_token, rounds)
    with torch.no_grad():
        routing: Contenders = {"the router, over a forward pass": partial(auto.route, one)}
        forward = partial(generate, plain, one, 1)
        return results | ratios(forward, routing, 4 * rounds)


def large_times(arguments: argparse.Namespace, dtype: str) -> dict[str, str]:
    load = partial(AutoModelForCausalLM.from_pretrained, dtype=dtype, device_map=arguments.device)
    merged, one = load(arguments.large), prompts(1, PROMPT)
    run = partial(generate, merged, one, route="chat")
    contenders = kernel_variants("SmolLM2-1.7B, the chat expert", run, arguments.device)
    return ratios(partial(generate, load(LARGE_BASE), one), contenders, arguments.rounds)


def encoding_times(arguments: argparse.Namespace, dtype: str) -> dict[str, str]:
    """On a random model, which needs no download."""
    model = random_model().to(arguments.device, getattr(torch, dtype))
    plain = AutoModelForCausalLM.from_config(model.config.text_config, dtype=dtype).eval()
    plain, results = plain.to(arguments.device), {}
    for batch in (1, 8):
        ids = prompts(batch, PROMPT)
        for name in ("light", "int4", "grid", "sparse", "factors", "whole"):
            case = {
                f"random deltas, {name}, batch {batch}": partial(generate, model, ids, route=name)
            }
            results |= ratios(partial(generate, plain, ids), case, arguments.rounds)
    return results


def print_resident_bytes(source: str, dtype: str) -> None:
    """In a fresh process: before loading, and after using every expert."""
    before = psutil.Process().memory_info().rss
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    routes = [{"route": name} for name in getattr(model.config, "expert_names", ())]
    for options in routes or [{}]:
        generate(model, prompts(1, PROMPT), 3, **options)
    print(before, psutil.Process().memory_info().rss)


def memory(auto_path: Path, paper_path: Path | None, dtype: str) -> dict[str, str]:
    def resident(source: Any) -> list[int]:
        code = f"import speed, sys; speed.print_resident_bytes(sys.argv[1], {dtype!r})"
        command = [sys.executable, "-c", code, str(source)]
        printed = subprocess.check_output(command, cwd=Path(__file__).parent)
        return list(map(int, printed.split()))

    idle, plain = resident(BASE)
    results = {}
    for recipe, path in (("auto", auto_path), ("paper", paper_path)):
        if path is None:
            continue
        own_idle, own = resident(path.resolve())
        results[f"resident memory, {recipe}"] = f"{own / plain:.2f}"
        results[f"the same less imports, {recipe}"] = f"{(own - own_idle) / (plain - idle):.2f}"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("auto", type=Path, nargs="?")
    parser.add_argument("paper", type=Path, nargs="?", help="the same pool, merged by that recipe")
    parser.add_argument("--beside", type=Path, help="another merge of the pool, to time as well")
    parser.add_argument("--peers", action="store_true", help="also time PEFT and other set-ups")
    parser.add_argument("--large", type=Path, help="SmolLM2-1.7B with its Instruct version as chat")
    parser.add_argument("--encodings", action="store_true", help="time each on a random model")
    parser.add_argument("--memory", action="store_true", help="also measure resident memory")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for dtype in arguments.dtypes:
        results = pool_times(arguments, dtype) if arguments.auto else {}
        results |= large_times(arguments, dtype) if arguments.large else {}
        results |= encoding_times(arguments, dtype) if arguments.encodings else {}
        results |= memory(arguments.auto, arguments.paper, dtype) if arguments.memory else {}
        table = tabulate(results.items(), ["case", dtype], "github", disable_numparse=True)
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
