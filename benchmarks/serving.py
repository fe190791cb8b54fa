"""The server's tokens a second, by its number of clients: python benchmarks/serving.py DIR FILE...

DIR is a merge. Each FILE holds one expert's prompts, as JSON lines with `prompt` or `messages`. The
plain model is the merge's centre in its stock class, behind the same server. Both servers run in
processes of their own and take turns, and a figure is the median over the rounds. Prompts repeat,
and so come from the cache, only if the files run out.
"""

import argparse
import json
import multiprocessing
import os
import signal
import socket
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import openai
from tabulate import tabulate

HOST = "127.0.0.1"

Prompt = dict[str, Any]


def serve(folder: str, plain: bool, port: int, dtype: str) -> None:
    """A merge or a stock checkpoint. `plain` serves a merge's centre alone."""
    import logging

    from transformers import AutoModelForCausalLM, AutoTokenizer

    from mediator_hf.serving.server import run

    logging.disable(logging.INFO)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="auto")
    if plain:
        stock = AutoModelForCausalLM.from_config(model.config.text_config, dtype=model.dtype)
        stock.load_state_dict(model.backbone.state_dict())
        model = stock.to(model.device).eval()
    run("served", model, AutoTokenizer.from_pretrained(folder), HOST, port)


@contextmanager
def server(folder: str, plain: bool, dtype: str) -> Iterator[openai.OpenAI]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(folder, plain, port, dtype)
    )
    process.start()
    try:
        client = openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="-", max_retries=0)
        while True:
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                if not process.is_alive():
                    raise
                time.sleep(0.5)
        yield client
    finally:
        if process.is_alive():
            os.kill(process.pid, signal.SIGINT)
        process.join(30)
        process.kill()


def read_prompts(files: list[Path]) -> Iterator[Prompt]:
    """One from each file in turn, without its answer."""

    def prompt(row: dict[str, Any]) -> Prompt:
        if "prompt" in row:
            return {"prompt": row["prompt"]}
        roles = [message["role"] for message in row["messages"]]
        return {"messages": row["messages"][: roles.index("user") + 1]}

    columns = [[*map(json.loads, path.read_bytes().splitlines())] for path in files]
    return cycle(prompt(row) for rows in zip(*columns, strict=False) for row in rows)


def rate(
    client: openai.OpenAI, prompts: list[Prompt], clients: int, length: int, experts: Counter[str]
) -> float:
    """Tokens a second, routing and prompts included. Every answer is greedy and of one length."""
    settings = {"generation_config": json.dumps({"min_new_tokens": length})}

    def ask(prompt: Prompt) -> int:
        endpoint = client.completions if "prompt" in prompt else client.chat.completions
        *_, last = endpoint.create(
            model="served",
            **prompt,
            max_tokens=length,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=settings,
        )
        experts.update(list(last.route))
        return last.usage.completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        tokens = sum(threads.map(ask, prompts))
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("merge")
    parser.add_argument("prompts", nargs="+", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    # The openai client calls the endpoint for plain text deprecated.
    warnings.filterwarnings("ignore", "deprecated")
    many, prompts = options.clients, read_prompts(options.prompts)
    # One client asks each file's expert once, and each of the many asks twice.
    requests = {1: len(options.prompts), many: 2 * many}
    rates: dict[tuple[str, int], list[float]] = {}
    experts: Counter[str] = Counter()
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(server(options.merge, name == "plain", options.dtype))
            for name in ("merge", "plain")
        }
        warm_up = list(islice(prompts, many))
        for client in clients.values():
            rate(client, warm_up, many, 4, Counter())
        for _ in range(options.rounds):
            for count, total in requests.items():
                asked = list(islice(prompts, total))
                for name, client in clients.items():
                    found = rate(client, asked, count, options.tokens, experts)
                    rates.setdefault((name, count), []).append(found)

    def ratio(over: tuple[str, int], under: tuple[str, int]) -> float:
        return statistics.median(a / b for a, b in zip(rates[over], rates[under], strict=True))

    rows = [
        [
            name,
            *(statistics.median(rates[name, count]) for count in (1, many)),
            ratio((name, many), (name, 1)),
            ratio((name, many), ("plain", many)),
        ]
        for name in clients
    ]
    headers = ["Tokens a second", "1 client", f"{many} clients", "over 1 client", "over plain"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    print("\nAnswers that each expert had a share in:", dict(experts))


if __name__ == "__main__":
    main()
