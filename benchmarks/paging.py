"""Measure a server that pages many experts against one with four: python benchmarks/paging.py WORK

WORK keeps random LoRA adapters of every linear layer, and their two merges. Each request names its
expert, and the nth is asked for in proportion to 1 / n. Answers differ in length, so the batch
keeps changing. An engine's two servers take turns, and a figure is the median over the rounds.
Answers of the paged server are then compared with those that generate() gives alone.

With --vllm, stock vLLM serves the same adapters and requests, with as many in its memory.
"""

import argparse
import json
import math
import random
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch
from urllib.request import urlopen

import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import save_file
from serving import MEDIATOR, server
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import mediator_hf

FEW, PROMPT_TOKENS, CACHE_TOKENS = 4, 32, 4096


class Request(NamedTuple):
    expert: str
    prompt: list[int]
    tokens: int


def write_adapters(base: str, folder: Path, count: int, rank: int) -> dict[str, str]:
    """Write those of `count` random adapters that are missing, and return each one's folder."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    shapes = {
        name: layer.weight.shape
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings()
    }
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    targets = sorted({name.rpartition(".")[2] for name in shapes})
    settings = json.dumps(config | {"r": rank, "lora_alpha": rank, "target_modules": targets})
    places = {f"expert-{number}": folder / str(number) for number in range(count)}
    for seed, place in enumerate(places.values()):
        if not (place / "adapter_config.json").exists():
            torch.manual_seed(seed)
            factors = {
                f"base_model.model.{name}.lora_{letter}.weight": 0.05 * torch.randn(shape)
                for name, (outputs, inputs) in shapes.items()
                for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
            }
            place.mkdir(parents=True, exist_ok=True)
            halved = {key: factor.bfloat16() for key, factor in factors.items()}
            save_file(halved, place / "adapter_model.safetensors")
            (place / "adapter_config.json").write_text(settings)
    return {name: str(place) for name, place in places.items()}


def merged(base: str, adapters: dict[str, str], out: Path) -> Path:
    """Merge the adapters as they are, unless `out` exists. Random ones need no self-check."""
    if not out.exists():
        with patch("mediator_hf.merging.self_check.run_check", return_value=[]):
            mediator_hf.merge(base=base, experts=adapters, recipe="lossless", out=out)
    return out


def traffic(experts: Sequence[str], count: int, tokens: int, seed: int) -> list[Request]:
    """Return requests for skewed experts. Only the seed decides their prompts and lengths."""
    draw = random.Random(seed)
    prompts = [draw.choices(range(20, 300), k=PROMPT_TOKENS) for _ in range(count)]
    lengths = [draw.randint(tokens - tokens // 2, tokens + tokens // 2) for _ in range(count)]
    names = draw.choices(experts, [1 / n for n in range(1, len(experts) + 1)], k=count)
    return [*map(Request, names, prompts, lengths)]


def answers(client: Any, requests: list[Request], clients: int) -> list[str]:
    """Return greedy answers of exactly the lengths that are asked for."""

    def ask(request: Request) -> str:
        expert, prompt, tokens = request
        at_least = {"generation_config": json.dumps({"min_new_tokens": tokens})}
        options = {"max_tokens": tokens, "temperature": 0}
        options["extra_body"] = {"min_tokens": tokens} if client.is_vllm else at_least
        reply = client.completions.create(model=expert, prompt=prompt, **options)
        assert reply.usage.completion_tokens == tokens
        return reply.choices[0].text

    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(ask, requests))


def processes(client: Any) -> list[psutil.Process]:
    return [client.process, *client.process.children(recursive=True)]


def cpu_seconds(client: Any) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes(client))


def expert_loads(client: Any) -> float:
    """Return how many experts our server has read. vLLM does not say."""
    with urlopen(str(client.base_url.join("/metrics"))) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        counts = (f.samples[0].value for f in families if f.name == "mediator_expert_loads")
        return next(counts, math.nan)


def compare(
    engine: str, commands: dict[int, list[Any]], names: list[str], options: argparse.Namespace
) -> tuple[list[dict[str, Any]], list[tuple[Request, str]]]:
    """Return a row for each number of experts, and the answers of the server with the most."""
    figures: dict[int, dict[str, list[float]]] = {count: defaultdict(list) for count in commands}
    written: list[tuple[Request, str]] = []
    with ExitStack() as stack:
        clients = {count: stack.enter_context(server(line)) for count, line in commands.items()}
        for count, client in clients.items():
            client.is_vllm = engine == "vLLM"
            # The memory is then as full as it is after a long run.
            filling = traffic(names[:count], 4 * options.room, tokens=1, seed=0)
            answers(client, [r._replace(prompt=r.prompt[:2]) for r in filling], options.clients)
        for number in range(1, options.rounds + 1):
            for count, client in [*clients.items()][:: -1 if number % 2 else 1]:
                requests = traffic(names[:count], options.requests, options.tokens, seed=number)
                loads, cpu, start = expert_loads(client), cpu_seconds(client), time.perf_counter()
                texts = answers(client, requests, options.clients)
                tokens, found = sum(request.tokens for request in requests), figures[count]
                found["tokens/s"].append(tokens / (time.perf_counter() - start))
                found["tokens/CPU s"].append(tokens / (cpu_seconds(client) - cpu))
                found["loads a request"].append((expert_loads(client) - loads) / len(requests))
                memory = sum(process.memory_full_info().pss for process in processes(client))
                found["MB"].append(memory / 1e6)
                written += zip(requests, texts, strict=True) if count != FEW else ()
    for found in figures.values():
        for rate, title in (("tokens/s", "over 4"), ("tokens/CPU s", "CPU over 4")):
            found[title] = [a / b for a, b in zip(found[rate], figures[FEW][rate], strict=True)]
        found["MB more than 4"] = [
            a - b for a, b in zip(found["MB"], figures[FEW]["MB"], strict=True)
        ]
    rows = [
        {"engine": engine, "experts": count} | {k: statistics.median(v) for k, v in found.items()}
        for count, found in figures.items()
    ]
    return rows, written


def vllm_command(adapters: dict[str, str], options: argparse.Namespace) -> list[Any]:
    """Return the command of a stock server, which has a slot for each client's adapter."""
    room = min(len(adapters), options.room)
    return [
        *(options.vllm, "-m", "vllm.entrypoints.cli.main", "serve", options.base),
        *(f"--dtype={options.dtype}", "--enforce-eager", "--max-model-len=512"),
        *("--max-num-batched-tokens=256", f"--max-num-seqs={options.clients}"),
        *("--enable-lora", f"--max-lora-rank={max(options.rank, 8)}"),
        *(f"--max-loras={min(room, options.clients)}", f"--max-cpu-loras={room}"),
        *("--lora-modules", *(f"{name}={place}" for name, place in adapters.items())),
    ]


def equal_to_solo(model: Any, written: list[tuple[Request, str]]) -> int:
    """Count the answers that are those of generate(), with one request at a time."""
    tokenizer, same = AutoTokenizer.from_pretrained(model.source_folder), 0
    for (expert, prompt, tokens), text in written:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), route=expert, **lengths)
        same += text == tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--experts", type=int, default=1000)
    parser.add_argument("--room", type=int, default=50, help="how many experts fit in memory")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=96, help="in each round")
    parser.add_argument("--tokens", type=int, default=64, help="in the average answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--checked", type=int, default=96, help="answers to compare with solo runs")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--vllm", metavar="PYTHON", help="the Python of an environment with vLLM")
    options = parser.parse_args()
    # The openai client calls the endpoint for plain text deprecated.
    warnings.filterwarnings("ignore", "deprecated")
    work = options.work / f"{Path(options.base).name}-rank-{options.rank}"
    adapters = write_adapters(options.base, work / "adapters", options.experts, options.rank)
    pools = {count: dict([*adapters.items()][:count]) for count in (FEW, options.experts)}
    folders = {count: merged(options.base, pools[count], work / str(count)) for count in pools}

    model: Any = mediator_hf.MediatorForCausalLM.from_pretrained(
        folders[options.experts], dtype=options.dtype, expert_memory="1GB"
    )
    bound = options.room * max(page.nbytes for page in model.experts.pages.values())
    flags = ["--dtype", options.dtype, "--kv-cache-tokens", CACHE_TOKENS]
    commands = {count: [*MEDIATOR, "serve", folder, *flags] for count, folder in folders.items()}
    commands[options.experts] += ["--expert-memory", bound]
    rows, written = compare("mediator", commands, [*adapters], options)
    checked = written[: options.checked]
    same = equal_to_solo(model, checked)
    print(f"Room for {options.room} experts is {bound / 1e6:.0f} MB.")
    print(f"{same} of {len(checked)} answers equal their solo run.")
    print(tabulate(rows, "keys", "github", floatfmt=".2f"), flush=True)
    if options.vllm:
        commands = {count: vllm_command(pool, options) for count, pool in pools.items()}
        rows, _ = compare("vLLM", commands, [*adapters], options)
        print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
