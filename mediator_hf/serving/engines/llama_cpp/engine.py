"""Ask llama-server for the tokens of an answer.

It blends the adapters by itself. A slot drops its cached prompt when a request scales the loaded
adapters differently, so that cache is keyed by the coefficients and the adapters themselves.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp

from mediator_hf.exporting.manifest import Manifest
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.api.fields import Json
from mediator_hf.serving.engines.engine import Generation, ScoredToken
from mediator_hf.serving.engines.probing import PROMPT, TOP
from mediator_hf.serving.export_preparation import BANNED, token_biases
from mediator_hf.serving.structured.grammar import Matcher

TITLE = "llama.cpp"
# They are in the order in which generate() applies them.
SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]
# The default parser of a reply fails on a stray byte. This one reads nothing.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaServer:
    """A client of a llama-server that has loaded a manifest's adapters, and then its probes."""

    def __init__(self, url: str, key: str, manifest: Manifest) -> None:
        self.url, self.headers = url, {"Authorization": f"Bearer {key}"}
        self.adapters, self.probes = manifest.adapters, manifest.probes

    @asynccontextmanager
    async def request(self, path: str, body: Json | None = None) -> AsyncIterator[Any]:
        """Send a request on a new connection, since closing that is what abandons an answer."""
        method, patient = "GET" if body is None else "POST", aiohttp.ClientTimeout()
        options: Json = {"json": body, "headers": self.headers, "timeout": patient}
        async with aiohttp.request(method, self.url + path, **options) as response:
            if response.status == 400:
                raise OptionError(
                    f"llama.cpp refuses: {(await response.json())['error']['message']}"
                )
            response.raise_for_status()
            yield response

    async def json(self, path: str, body: Json | None = None) -> Any:
        """Return the JSON of the reply to a GET, or to a POST of `body`."""
        async with self.request(path, body) as response:
            return await response.json()

    async def events(self, body: Json) -> AsyncGenerator[Json, None]:
        """Yield the events of a streamed completion."""
        async with self.request("/completion", body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise RuntimeError(f"llama-server failed: {event['error']}")
                    yield event

    def scales(self, weights: dict[str, float], probe: str | None = None) -> list[Json]:
        """Return a scale for every adapter and probe, since an empty list would apply them all."""
        scales = [weights.get(name, 0.0) for name in self.adapters]
        scales += [float(kind == probe) for kind in self.probes]
        return [{"id": index, "scale": scale} for index, scale in enumerate(scales)]

    async def next_scores(
        self, prompt: list[int], scales: list[Json], count: int, cached: bool = True
    ) -> Json:
        """Return a step that lists the `count` likeliest tokens after a prompt."""
        body = {"prompt": prompt, "n_predict": 1, "n_probs": count, "temperature": 0.0}
        # A token that is half a character would come back with no probabilities.
        body |= {"lora": scales, "cache_prompt": cached, "grammar": 'root ::= "a"'}
        [step] = (await self.json("/completion", body))["completion_probabilities"]
        return step

    async def score(self, probe: str | None) -> dict[int, float]:
        """Return the likeliest tokens' log-probabilities after a fixed prompt, under `probe`."""
        step = await self.next_scores(PROMPT, self.scales({}, probe), TOP, cached=False)
        return {entry["id"]: entry["logprob"] or 0.0 for entry in step["top_logprobs"]}


def _scores(step: Json) -> dict[int, float]:
    """Return the log-probabilities in a step: the likeliest first, and then that of its token."""
    return {entry["id"]: entry["logprob"] for entry in (*step["top_logprobs"], step)}


class LlamaCppEngine:
    """The engine in front of a llama-server that writes `slots` answers at once."""

    def __init__(self, server: LlamaServer, tokenizer: Any, slots: int = 1) -> None:
        self.server, self.tokenizer, self.slots = server, tokenizer, asyncio.Semaphore(slots)

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Yield the answer's tokens.

        The answer keeps a slot between its requests, or another would take its cache. A separate
        task writes it, so that a client that reads slowly does not keep the slot.
        """
        outputs = asyncio.Queue[int | None]()

        async def write() -> None:
            try:
                async with self.slots, aclosing(self._tokens(generation)) as tokens:
                    async for token in tokens:
                        outputs.put_nowait(token)
            finally:
                outputs.put_nowait(None)

        writer = asyncio.create_task(write())
        try:
            while (token := await outputs.get()) is not None:
                yield token
            await writer
        finally:
            writer.cancel()

    async def _tokens(self, generation: Generation) -> AsyncGenerator[int, None]:
        """Yield the tokens of as many requests as the answer takes, each going on from the cache.

        llama-server stops at every token that could end any model's turn, and has no least length.
        """
        written: list[int] = []
        go_on = partial(self._continue, generation)
        if generation.is_penalised or generation.grammar or generation.logprobs is not None:
            matcher = None if generation.grammar is None else Matcher(generation.grammar)
            go_on = partial(self._one_token, generation, matcher)
        while len(written) < generation.max_new_tokens:
            before = len(written)
            async with aclosing(go_on(list(written))) as tokens:
                async for token in tokens:
                    written.append(token)
                    yield token
                    if token in generation.end_tokens or len(written) == generation.max_new_tokens:
                        return
            if len(written) == before:
                return

    async def score(self, generation: Generation, positions: list[int]) -> list[ScoredToken]:
        """Ask for each token in turn, since llama-server gives no scores for a prompt."""
        scored = []
        async with self.slots:
            for at in positions:
                token = generation.prompt[at]
                body = self._body(replace(generation, prompt=generation.prompt[:at]), [])
                body |= {"temperature": 0.0, "samplers": ["temperature"]}
                _, step = await self._draw(body | {"logit_bias": [[token, -BANNED]]}, generation)
                scored.append(await self._scored(token, step, body, generation))
        return scored

    async def _one_token(
        self, generation: Generation, matcher: Matcher | None, written: list[int]
    ) -> AsyncGenerator[int, None]:
        """Yield one token, for an answer that needs our work between its tokens.

        Its penalties go as biases, since llama-server's would count the prompt. A token that its
        grammar forbids is drawn again with all such tokens banned, which is far slower to send.
        """
        body = self._body(generation, written)
        token, step = await self._draw(body, generation)
        if matcher is not None:
            if not (allowed := await asyncio.to_thread(matcher.allowed))[token]:
                banned = [[other, False] for other in (~allowed).nonzero()[:, 0].tolist()]
                # With the same seed, the second draw would depend on the first.
                seed = body["seed"] if body["seed"] < 0 else body["seed"] ^ 2**30
                again = body | {"logit_bias": body["logit_bias"] + banned, "seed": seed}
                token, step = await self._draw(again, generation)
            matcher.take(token)
        if generation.logprobs is not None:
            token = await self._scored(token, step, body, generation)
        yield token

    async def _draw(self, body: Json, generation: Generation) -> tuple[int, Json | None]:
        """Return one token, and llama-server's scores for it if any were wanted and given."""
        count = 0 if generation.logprobs is None else max(generation.logprobs, 1)
        one: Json = {"n_predict": 1, "return_tokens": True, "n_probs": count}
        one["response_fields"] = ["tokens", "completion_probabilities"]
        reply = await self.server.json("/completion", body | one)
        return reply["tokens"][0], next(iter(reply.get("completion_probabilities", ())), None)

    async def _scored(
        self, token: int, step: Json | None, body: Json, generation: Generation
    ) -> ScoredToken:
        """Return a token with its scores. One that is half a character comes without any, and is
        looked for among those of another token in its place."""
        counts = iter((256, 4096, 2**31 - 1))
        while step is None or token not in (scores := _scores(step)):
            step = await self.server.next_scores(body["prompt"], body["lora"], next(counts))
        return ScoredToken(token, scores[token], [*scores.items()][: generation.logprobs])

    async def _continue(
        self, generation: Generation, written: list[int]
    ) -> AsyncGenerator[int, None]:
        """Yield the tokens that follow those `written`, until llama-server stops."""
        body, seen = self._body(generation, written), 0
        async with aclosing(self.server.events(body)) as events:
            async for event in events:
                count = event["tokens_predicted"] - seen
                if event["stop"]:
                    if count and event["stop_type"] == "eos" and generation.end_tokens:
                        yield generation.end_tokens[0]
                    elif count:
                        # The answer ends inside a character.
                        for token in self._spelling("\N{REPLACEMENT CHARACTER}"):
                            yield token
                    return
                seen += count
                for token in event["tokens"] if count == 1 else self._spelling(event["content"]):
                    yield token
        raise RuntimeError("llama-server closed the stream early.")

    def _spelling(self, text: str) -> list[int]:
        """Return the tokens of `text`. A stream gives only text for those inside a character."""
        # After a line break, since some tokenizers put a space before a text.
        start, whole = self.tokenizer(["\n", "\n" + text], add_special_tokens=False)["input_ids"]
        return whole[len(start) :]

    def _body(self, generation: Generation, written: list[int]) -> Json:
        """Return the request that asks llama-server to go on after the tokens `written`."""
        settings, biases = generation.settings, token_biases(generation)
        if generation.is_penalised:
            for token, count in Counter(written).items():
                penalty = generation.frequency_penalty * count + generation.presence_penalty
                biases[token] = biases.get(token, 0.0) - penalty
        # -1 asks for a random seed, and so does the largest one.
        seed = -1 if generation.seed is None else (generation.seed + len(written)) % (2**32 - 1)
        prompt, length = generation.prompt + written, generation.max_new_tokens
        if len(written) < (shortest := settings.get("min_new_tokens", 0)):
            biases |= dict.fromkeys(generation.end_tokens, BANNED)
            length = min(length, shortest)
        return {
            "prompt": prompt,
            "lora": self.server.scales(generation.adapter_scales(TITLE)),
            "n_predict": length - len(written),
            "samplers": SAMPLERS,
            "temperature": settings["temperature"] if settings["do_sample"] else 0.0,
            "top_k": settings["top_k"] or 0,
            "top_p": settings["top_p"],
            "min_p": settings["min_p"] or 0.0,
            "repeat_penalty": settings["repetition_penalty"],
            "repeat_last_n": len(generation.prompt) + generation.max_new_tokens,
            # The server's flags, or the GGUF file, could set these.
            **dict.fromkeys(("frequency_penalty", "presence_penalty", "dynatemp_range"), 0.0),
            "mirostat": 0,
            "logit_bias": list(biases.items()),
            "seed": seed,
            "chat_parser": NO_PARSER,
            "response_fields": ["stop", "stop_type", "tokens_predicted"],
        }

    def close(self) -> None:
        """Do nothing, since the version's other resources include llama-server."""
