"""Follow the server's memory under traffic: python benchmarks/server_memory.py DIR

DIR is a merge with a router. Every prompt has words that no earlier one had. Half the answers are
streamed, a third are blends, and one in twenty each leaves the batch, is refused, or loses its
client. At the end, many clients each send all but the last byte of the largest body.
"""

import argparse
import json
import random
import string
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection

from serving import HOST, MEDIATOR, server

PATH, BODY_BYTES = "/v1/chat/completions", 2**20


def ask(port: int, experts: list[str], number: int) -> None:
    """Send the request with this `number`, which decides its words and its kind."""
    rng, kind = random.Random(number), number % 20
    words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 12))) for _ in range(6))
    body = {"messages": [{"role": "user", "content": " ".join(words)}], "stream": number % 2 == 0}
    body["max_tokens"] = {0: 50, 1: -1}.get(kind, rng.randint(1, 4))
    if number % 3 == 0:
        body["route"] = {name: rng.random() for name in rng.sample(experts, 2)}
    if kind == 2:
        body["generation_config"] = json.dumps({"do_sample": True, "typical_p": 0.9})
    with closing(HTTPConnection(HOST, port)) as link:
        link.request("POST", PATH, json.dumps(body))
        with link.getresponse() as reply:
            if reply.status != (400 if kind == 1 else 200):
                raise RuntimeError(f"Status {reply.status}: {reply.read().decode()}")
            reply.read(1 if kind == 0 else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("merge")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--requests", type=int, default=1000, help="in each round")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--uploads", type=int, default=300)
    options = parser.parse_args()
    with server([*MEDIATOR, "serve", options.merge]) as client:

        def megabytes() -> float:
            return client.process.memory_info().rss / 1e6

        port, experts = client.base_url.port, [model.id for model in client.models.list()][1:]
        for end in range(options.requests, options.rounds * options.requests + 1, options.requests):
            with ThreadPoolExecutor(options.clients) as threads:
                list(threads.map(partial(ask, port, experts), range(end - options.requests, end)))
            print(f"{megabytes():.1f} MB after {end} requests", flush=True)
        before = megabytes()
        with ExitStack() as links:
            for _ in range(options.uploads):
                link = links.enter_context(closing(HTTPConnection(HOST, port, timeout=5)))
                with suppress(OSError):
                    link.request(
                        "POST", PATH, b" " * (BODY_BYTES - 1), {"Content-Length": BODY_BYTES}
                    )
            time.sleep(3)
            print(f"{megabytes() - before:.1f} MB more with {options.uploads} unfinished uploads")


if __name__ == "__main__":
    main()
