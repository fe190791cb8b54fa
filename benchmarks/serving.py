"""Measure the server's tokens a second by its clients: python benchmarks/serving.py DIR FILE...

DIR is a merge. Each FILE holds one expert's prompts, as JSON lines with `prompt` or `messages`. The
plain model is the merge's centre, served as a merge that has no deltas and no router. Both servers
run in separate processes and take turns, and a figure is the median over the rounds. Prompts
repeat, and so come from the cache, only if the files run out.

With --against, the other server is that of another checkout, which serves the same merge.
"""

import argparse
import json
import os
import signal
import socket
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import openai
import psutil
from tabulate import tabulate

import mediator_hf

HOST, START_SECONDS = "127.0.0.1", 900
MEDIATOR = [sys.executable, "-m", "mediator_hf"]
# These suit vLLM on a small machine without a GPU, and nothing leaves that machine.
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

Prompt = dict[str, Any]


def free_port() -> str:
    with socket.create_server((HOST, 0)) as free:
        return str(free.getsockname()[1])


@contextmanager
def server(command: Sequence[object], **environment: str) -> Iterator[Any]:
    """Start a server on a free port, and yield a client whose `process` is that server."""
    port, environment = free_port(), ENVIRONMENT | dict(os.environ) | environment
    client: Any = openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="key", max_retries=0)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [*map(str, command), "--host", HOST, "--port", port]
        client.process = psutil.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _answers(client):
                if client.process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"The server did not start:\n{log.read()[-6000:]}")
                time.sleep(0.5)
            yield client
        finally:
            if client.process.poll() is None:
                client.process.send_signal(signal.SIGTERM)
                client.process.wait()


def _answers(client: openai.OpenAI) -> bool:
    try:
        client.models.list()
    except (openai.APIConnectionError, openai.InternalServerError):
        return False
    return True


def merge_without_deltas(checkpoint: str | Path, out: Path) -> Path:
    """Wrap a stock checkpoint as a merge, since the server takes nothing else.

    Its one expert is the checkpoint itself, so no layer has a delta, and it has no router.
    """
    source = str(checkpoint)
    # Any expert but the fallback would get a router from the description in its card.
    mediator_hf.merge(
        base=source, experts={"plain": source}, fallback="plain", recipe="lossless", out=out
    )
    return out


def first_model(client: openai.OpenAI) -> str:
    """Return the name of the routed merge, or of its first expert if it has no router."""
    return client.models.list().data[0].id


def read_prompts(files: list[Path]) -> Iterator[Prompt]:
    """Yield a prompt from each file in turn, without its answer, for ever."""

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
    """Return tokens a second, routing and prompts included, and count who answered in `experts`.

    Every answer is greedy and has `length` tokens.
    """
    settings = {"generation_config": json.dumps({"min_new_tokens": length})}
    model = first_model(client)

    def ask(prompt: Prompt) -> int:
        endpoint = client.completions if "prompt" in prompt else client.chat.completions
        *_, last = endpoint.create(
            model=model,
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
    parser.add_argument("--against", metavar="CHECKOUT", help="compare with this, not with plain")
    options = parser.parse_args()
    # The openai client calls the endpoint for plain text deprecated.
    warnings.filterwarnings("ignore", "deprecated")
    many, prompts = options.clients, read_prompts(options.prompts)
    # One client asks each file's expert once, and each of the many asks twice.
    requests = {1: len(options.prompts), many: 2 * many}
    rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    # Other work on the machine changes these far less than it does the rates.
    cpu_rates: dict[tuple[str, int], list[float]] = defaultdict(list)
    experts: Counter[str] = Counter()
    with ExitStack() as stack:

        def started(model: object, **environment: str) -> Any:
            # -P keeps the current folder from outranking the other checkout.
            command = [
                sys.executable,
                "-P",
                *MEDIATOR[1:],
                "serve",
                model,
                "--dtype",
                options.dtype,
            ]
            return stack.enter_context(server(command, **environment))

        clients = {"merge": started(options.merge)}
        if options.against:
            clients["other checkout"] = started(options.merge, PYTHONPATH=options.against)
        else:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            mediator_hf.export(options.merge, centre=True, out=work / "centre")
            clients["plain"] = started(merge_without_deltas(work / "centre", work / "plain"))
        warm_up = list(islice(prompts, many))
        for client in clients.values():
            rate(client, warm_up, many, 4, Counter())
        for number in range(options.rounds):
            for count, total in requests.items():
                asked = list(islice(prompts, total))
                for name, client in [*clients.items()][:: -1 if number % 2 else 1]:
                    before = sum(client.process.cpu_times()[:2])
                    rates[name, count].append(rate(client, asked, count, options.tokens, experts))
                    seconds = sum(client.process.cpu_times()[:2]) - before
                    cpu_rates[name, count].append(total * options.tokens / seconds)

    def ratio(over: list[float], under: list[float]) -> float:
        return statistics.median(a / b for a, b in zip(over, under, strict=True))

    *_, other = clients
    for title, found in (("Tokens a second", rates), ("Tokens a second of CPU", cpu_rates)):
        rows = [
            [
                name,
                *(statistics.median(found[name, count]) for count in (1, many)),
                ratio(found[name, many], found[name, 1]),
                *(ratio(found[name, count], found[other, count]) for count in (1, many)),
            ]
            for name in clients
        ]
        headers = [title, "1 client", f"{many} clients", "over 1 client"]
        headers += [f"{count} over {other}" for count in (1, many)]
        print(tabulate(rows, headers, "github", floatfmt=".3f"), end="\n\n")
    print("Answers that each expert had a share in:", dict(experts))


if __name__ == "__main__":
    main()
