"""Hold the server under load through reloads and dropped connections: python benchmarks/soak.py

It makes three versions of a tiny merge. The second has another expert and the first's centre, and
the third has another centre. A server with no batch answers every request alone on each version.
Then many clients send those requests, and each reply must equal the solo run of the version that
it names. Meanwhile the versions and a damaged one are reloaded in turn, by request and by signal.
At the end the server is filled to its limit, and its refusals are timed.
"""

import argparse
import asyncio
import json
import math
import random
import shutil
import signal
import statistics
import string
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from serving import HOST, MEDIATOR, server
from tabulate import tabulate

import mediator_hf

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import forms
import tiny

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
EXPERTS = ("math", "code", "qa")
MAX_REQUESTS, DROPPED_SHARE = 512, 0.1

Json = dict[str, Any]
Request = tuple[str, Json]


def make_versions(home: Path) -> list[Path]:
    """Write three versions that are whole, and then one with a changed byte."""
    options: Json = {"budget": 1, "calibration_tokens": 64}
    pools = [tiny.make_pool(home / family, family) for family in ("llama", "qwen2")]
    first, second, third, damaged = (home / name for name in ("1", "2", "3", "damaged"))
    for pool, out in zip(pools, (first, third), strict=True):
        mediator_hf.merge(
            base=pool.base, experts=pool.experts, prompts=pool.prompts, out=out, **options
        )
    source = tiny.save(tiny.fine_tuned(tiny.base_model(), "newer"), home / "newer")
    mediator_hf.add(first, expert="math", source=source, replace=True, out=second)
    shard = next(shutil.copytree(second, damaged).glob("expert-*"))
    content = shard.read_bytes()
    shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    return [first, second, third, damaged]


def make_request(number: int) -> Request:
    """Return the path and the body of the request with this number, which decides its kind."""
    rng = random.Random(number)
    texts = tiny.prompts(rng.choice(EXPERTS), 2, seed=1000 + number)
    body: Json = {"max_tokens": rng.randint(4, 24), "temperature": 0}
    chat = body | {"messages": [{"role": "user", "content": texts[0]}]}
    sampled = {"temperature": 0.8, "top_k": 20, "seed": number}
    call = {"tools": forms.TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    kinds = [
        *[(CHAT, chat)] * 4,
        (CHAT, chat | sampled),
        (CHAT, chat | sampled | {"n": 2}),
        (CHAT, chat | {"route": {name: rng.random() for name in rng.sample(EXPERTS, 2)}}),
        (CHAT, chat | {"experts": rng.sample(EXPERTS, 2), "logprobs": True}),
        (CHAT, chat | {"response_format": forms.ORDER, "max_tokens": 48}),
        (CHAT, chat | call | {"max_tokens": 64}),
        # This setting takes it out of the batch.
        (CHAT, chat | {"generation_config": '{"max_time": 600}'}),
        (TEXT, body | {"prompt": texts}),
        (TEXT, body | {"prompt": ". ".join(texts), "echo": True, "logprobs": 1, "max_tokens": 1}),
    ]
    return kinds[number % len(kinds)]


async def ask(session: aiohttp.ClientSession, request: Request, stream: bool) -> tuple[str, Any]:
    """Return a reply's fingerprint, and each choice's route, text, ending and scores by index."""
    path, body = request
    async with session.post(path, json=body | {"stream": stream}) as response:
        content = await response.text()
    response.raise_for_status()
    lines = [line[6:] for line in content.splitlines() if line] if stream else [content, "[DONE]"]
    assert lines.pop() == "[DONE]"
    parts = [*map(json.loads, lines)]
    [version] = {part["system_fingerprint"] for part in parts}
    choices: dict[int, Json] = defaultdict(lambda: {"text": "", "scores": []})
    for part, choice in ((each, choice) for each in parts for choice in each["choices"]):
        found, scores = choices[choice["index"]], choice["logprobs"] or {}
        message = choice.get("message") or choice.get("delta") or {}
        calls = [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
        found["text"] += "".join([choice.get("text", ""), message.get("content", ""), *calls])
        found["scores"] += [score or 0.0 for score in scores.get("token_logprobs", ())]
        found["scores"] += [entry["logprob"] for entry in scores.get("content", ())]
        found |= {"route": choice.get("route", part["route"]), "end": choice["finish_reason"]}
    return version, dict(choices)


def is_same(found: Any, expected: Any) -> bool:
    """Compare two values of JSON, whose numbers may differ by rounding."""
    if isinstance(expected, dict):
        return found.keys() == expected.keys() and all(
            is_same(found[k], expected[k]) for k in found
        )
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(is_same, found, expected))
    if isinstance(expected, float):
        return math.isclose(found, expected, abs_tol=1e-3)
    return found == expected


def session_for(client: Any) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    return aiohttp.ClientSession(f"http://{HOST}:{client.base_url.port}", connector=connector)


def point(link: Path, folder: Path) -> None:
    link.with_name("next").symlink_to(folder)
    link.with_name("next").replace(link)


async def solo_runs(version: Path, requests: list[Request]) -> tuple[str, list[Any]]:
    """Return a version's fingerprint, and its reply to each request on an otherwise idle server."""
    with server([*MEDIATOR, "serve", version, "--kv-cache-tokens=0"]) as client:
        async with session_for(client) as session:
            replies = [await ask(session, request, stream=False) for request in requests]
    return replies[0][0], [choices for _, choices in replies]


class Soak:
    """One run against a server's `process`. `expected` has the solo runs by fingerprint."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        process: psutil.Process,
        requests: list[Request],
        expected: dict[str, list[Any]],
        seconds: float,
    ) -> None:
        self.session, self.process, self.requests = session, process, requests
        self.expected, self.counts = expected, Counter[str]()
        self.end = time.monotonic() + seconds

    async def client(self, seed: int) -> None:
        rng = random.Random(seed)
        while time.monotonic() < self.end:
            number = rng.randrange(len(self.requests))
            try:
                if rng.random() < DROPPED_SHARE:
                    await self._drop(rng)
                    continue
                version, found = await ask(self.session, self.requests[number], rng.random() < 0.5)
            except Exception as error:
                self.counts["failed"] += 1
                print(f"Request {number} failed: {error!r}", flush=True)
                continue
            is_right = is_same(found, expected := self.expected[version][number])
            self.counts["right" if is_right else "wrong"] += 1
            if not is_right:
                print(f"Request {number} on {version}: {found} in place of {expected}", flush=True)

    async def _drop(self, rng: random.Random) -> None:
        """Send a long request with new words, and leave at some point before its end."""
        words = " ".join("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(5))
        body: Json = {"prompt": words, "max_tokens": 400, "logit_bias": {0: -100}, "stream": True}
        body["n"] = rng.randint(1, 2)
        if rng.random() < 0.02:
            schema = {"enum": [words * 9]}
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        try:
            async with asyncio.timeout(rng.uniform(0, 0.5) if rng.random() < 0.5 else None):
                async with self.session.post(TEXT, json=body) as response:
                    response.raise_for_status()
                    await response.content.readline()
                    response.close()
        except TimeoutError:
            pass
        self.counts["dropped"] += 1

    async def operator(self, link: Path, versions: list[Path], seconds: float) -> None:
        """Reload each version in turn, and check which one is then served."""
        names = [*self.expected, [*self.expected][-1]]
        for turn, index in enumerate(cycle([1, 2, 3, 0])):
            await asyncio.sleep(seconds)
            if time.monotonic() >= self.end:
                return
            point(link, versions[index])
            if index < 3 and turn % 3 == 0:
                self.process.send_signal(signal.SIGHUP)
                async with asyncio.timeout(300):
                    while await self._version() != names[index]:
                        await asyncio.sleep(0.5)
            else:
                async with self.session.post("/reload") as response:
                    assert response.status == (200 if index < 3 else 409), await response.text()
            assert await self._version() == names[index]
            self.counts["reloads" if index < 3 else "damaged versions refused"] += 1

    async def _version(self) -> str:
        async with self.session.get("/v1/models/base") as response:
            return (await response.json())["system_fingerprint"]

    async def watcher(self, seconds: float) -> list[list[float]]:
        """Return a row of the server's figures for each period of so many seconds."""
        rows: list[list[float]] = []
        while time.monotonic() + seconds / 2 < self.end:
            stop, megabytes = time.monotonic() + seconds, []
            while time.monotonic() < stop:
                megabytes.append(self.process.memory_info().rss / 1e6)
                await asyncio.sleep(1)
            held = self.process.num_threads(), self.process.num_fds()
            sizes = statistics.median(megabytes), max(megabytes)
            rows.append([(len(rows) + 1) * seconds / 60, self.counts["right"], *sizes, *held])
            print(*(f"{figure:.0f}" for figure in rows[-1]), dict(self.counts), flush=True)
        return rows

    async def refusal_seconds(self) -> list[float]:
        """Fill the server with long answers, and return how long each further request took."""
        await asyncio.sleep(5)
        long = {"prompt": "a", "n": 128, "max_tokens": 500, "logit_bias": {0: -100}, "stream": True}
        times = []
        async with AsyncExitStack() as held:
            filling = [self.session.post(TEXT, json=long) for _ in range(MAX_REQUESTS // 128)]
            for waiting in filling:
                held.callback(asyncio.ensure_future(held.enter_async_context(waiting)).cancel)
            await asyncio.sleep(3)
            for _ in range(200):
                start = time.perf_counter()
                async with self.session.post(TEXT, json={"prompt": "a"}) as response:
                    assert response.status == 429, response.status
                times.append(time.perf_counter() - start)
        return times


async def run(options: argparse.Namespace, home: Path) -> bool:
    """Run the soak, print its figures, and return whether every answer was right."""
    versions, link = make_versions(home), home / "live"
    requests = [make_request(number) for number in range(options.requests)]
    expected = dict([await solo_runs(version, requests) for version in versions[:3]])
    point(link, versions[0])
    flags = [f"--max-requests={MAX_REQUESTS}", "--route-log", home / "routes.jsonl"]
    with server([*MEDIATOR, "serve", link, *flags]) as client:
        async with session_for(client) as session:
            soak = Soak(session, client.process, requests, expected, 60 * options.minutes)
            rows, *_ = await asyncio.gather(
                soak.watcher(6 * options.minutes),
                soak.operator(link, versions, options.reload_seconds),
                *map(soak.client, range(options.clients)),
            )
            times = await soak.refusal_seconds()
    headers = ["Minutes", "Right answers", "Median MB", "Most MB", "Threads", "Open files"]
    print(tabulate(rows, headers, "github", floatfmt=".0f"), dict(soak.counts), sep="\n")
    print(f"Status 429 took {statistics.median(times):.4f} s, and at most {max(times):.4f} s.")
    return not soak.counts["wrong"] + soak.counts["failed"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=130, help="how many different ones")
    parser.add_argument("--reload-seconds", type=float, default=15, help="between reloads")
    with tempfile.TemporaryDirectory() as home:
        sys.exit(not asyncio.run(run(parser.parse_args(), Path(home))))


if __name__ == "__main__":
    main()
