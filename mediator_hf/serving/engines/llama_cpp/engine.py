"""Asks llama-server for the tokens of an answer. It blends the adapters by itself."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp

from mediator_hf.exporting.manifest import Manifest
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.engines.probing import PROMPT, TOP
from mediator_hf.serving.export_preparation import BANNED, token_biases

Json = dict[str, Any]

# In the order of generate().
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
        """On a connection of its own, since closing that is what abandons an answer."""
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
        async with self.request(path, body) as response:
            return await response.json()

    async def events(self, body: Json) -> AsyncGenerator[Json, None]:
        async with self.request("/completion", body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: "):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise RuntimeError(f"llama-server failed: {event['error']}")
                    yield event

    def scales(self, route: dict[str, float], probe: str | None = None) -> list[Json]:
        """Every adapter's, since an empty list would apply them all."""
        scales = [route.get(name, 0.0) for name in self.adapters]
        scales += [float(kind == probe) for kind in self.probes]
        return [{"id": index, "scale": scale} for index, scale in enumerate(scales)]

    async def score(self, probe: str | None) -> dict[int, float]:
        body = {"prompt": PROMPT, "n_predict": 1, "n_probs": TOP, "temperature": 0.0}
        # A token that is half a character would come back with no probabilities.
        body |= {"lora": self.scales({}, probe), "cache_prompt": False, "grammar": 'root ::= "a"'}
        [step] = (await self.json("/completion", body))["completion_probabilities"]
        return {own["id"]: own["logprob"] or 0.0 for own in step["top_logprobs"]}


class LlamaCppEngine:
    """`slots` is how many answers llama-server writes at once."""

    def __init__(self, server: LlamaServer, tokenizer: Any, slots: int = 1) -> None:
        self.server, self.tokenizer, self.slots = server, tokenizer, asyncio.Semaphore(slots)

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        """An answer keeps a slot between its requests, or another would take its cache. A task of
        its own writes it, so that a client that reads slowly does not keep the slot."""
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
        """llama-server stops at every token that could end any model's turn, and knows no least
        length. So an answer may take several requests, each going on from the cache."""
        written: list[int] = []
        go_on = self._penalised_token if generation.is_penalised else self._continue
        while len(written) < generation.max_new_tokens:
            before = len(written)
            async with aclosing(go_on(generation, list(written))) as tokens:
                async for token in tokens:
                    written.append(token)
                    yield token
                    if token in generation.end_tokens or len(written) == generation.max_new_tokens:
                        return
            if len(written) == before:
                return

    async def _penalised_token(
        self, generation: Generation, written: list[int]
    ) -> AsyncGenerator[int, None]:
        """llama-server's own penalties count the prompt too, so ours go as each token's biases."""
        one = {"n_predict": 1, "return_tokens": True, "response_fields": ["tokens"]}
        reply = await self.server.json("/completion", self._body(generation, written) | one)
        yield reply["tokens"][0]

    async def _continue(
        self, generation: Generation, written: list[int]
    ) -> AsyncGenerator[int, None]:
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
        """A stream leaves out the tokens that end inside a character, but has their text."""
        # After a line break, since some tokenizers put a space before a text.
        start, whole = self.tokenizer(["\n", "\n" + text], add_special_tokens=False)["input_ids"]
        return whole[len(start) :]

    def _body(self, generation: Generation, written: list[int]) -> Json:
        settings, biases = generation.settings, token_biases(generation)
        for token, count in Counter(written if generation.is_penalised else ()).items():
            penalty = generation.frequency_penalty * count + generation.presence_penalty
            biases[token] = biases.get(token, 0.0) - penalty
        prompt, length = generation.prompt + written, generation.max_new_tokens
        if len(written) < (shortest := settings.get("min_new_tokens", 0)):
            biases |= dict.fromkeys(generation.end_tokens, BANNED)
            length = min(length, shortest)
        return {
            "prompt": prompt,
            "lora": self.server.scales(generation.weights),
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
            # The largest seed asks for a random one.
            "seed": -1
            if generation.seed is None
            else (generation.seed + len(written)) % (2**32 - 1),
            "chat_parser": NO_PARSER,
            "response_fields": ["stop", "stop_type", "tokens_predicted"],
        }

    def close(self) -> None:
        """The launcher stops the server."""
