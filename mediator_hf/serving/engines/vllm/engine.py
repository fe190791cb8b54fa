"""Ask vLLM's engine client for the tokens of an answer."""

import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from mediator_hf.exporting.manifest import Manifest
from mediator_hf.exporting.vllm_format import MAX_BIASES
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.api.errors import field_error
from mediator_hf.serving.concurrency import all_of
from mediator_hf.serving.engines.engine import Generation, ScoredToken
from mediator_hf.serving.engines.probing import PROMPT, TOP, check_adapted
from mediator_hf.serving.export_preparation import token_biases
from mediator_hf.serving.structured.grammar import Matcher

from .blends import RELEASE_SECONDS, BlendStore, KeyedAdapter

TITLE, HEAD = "vLLM", "lm_head"
# This is vLLM's name for llguidance, in whose language our grammars are.
GRAMMAR_BACKEND = "guidance"
POSITIONS_AT_ONCE = 32

# vLLM adds the centre's end tokens, and its worker stops if there are then more than 128.
MAX_END_TOKENS = 64


def lora_request(adapter: KeyedAdapter) -> LoRARequest:
    """Name an adapter by its key, so that all the API servers of one engine agree on its id."""
    number = int.from_bytes(sha256(adapter.key.encode()).digest()) % (2**31 - 1) + 1
    return LoRARequest(adapter.key, number, str(adapter.folder))


def sampling_params(generation: Generation) -> SamplingParams:
    """Return a generation's settings in vLLM's form. Refuse those that would stop its worker."""
    settings, biases = generation.settings, token_biases(generation)
    if len(biases) > MAX_BIASES or len(generation.end_tokens) > MAX_END_TOKENS:
        raise OptionError(
            f"vLLM takes at most {MAX_END_TOKENS} end tokens, and {MAX_BIASES} tokens that are "
            "biased, suppressed or unknown to the expert."
        )
    grammar = generation.grammar
    return SamplingParams(
        temperature=settings["temperature"] if settings["do_sample"] else 0.0,
        top_k=settings["top_k"] or 0,
        top_p=max(settings["top_p"], 1e-9),
        min_p=settings["min_p"] or 0.0,
        repetition_penalty=settings["repetition_penalty"],
        frequency_penalty=generation.frequency_penalty,
        presence_penalty=generation.presence_penalty,
        logit_bias=biases or None,
        seed=None if generation.seed is None else generation.seed % 2**63,
        max_tokens=generation.max_new_tokens,
        min_tokens=min(settings.get("min_new_tokens", 0), generation.max_new_tokens),
        # The centre's end tokens are those of all the experts.
        ignore_eos=True,
        stop_token_ids=list(generation.end_tokens),
        logprobs=generation.logprobs,
        structured_outputs=StructuredOutputsParams(grammar=grammar.text) if grammar else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


class VllmEngine:
    """The engine in front of vLLM's `client`, which has loaded the export in `folder`."""

    def __init__(self, client: Any, folder: Path, manifest: Manifest) -> None:
        self.client, self.folder, self.manifest = client, folder, manifest
        adapters = {name: manifest.adapter(folder, name) for name in manifest.adapters}
        lora = client.vllm_config.lora_config
        self.blends = BlendStore(adapters, manifest.max_blends, lora.max_lora_rank if lora else 0)

    async def start(self, common_blends: list[dict[str, float]]) -> None:
        """Check the probes, and load every adapter, since a later failure would stop vLLM."""
        await check_adapted(TITLE, self.manifest.probes, self._score)
        for weights in [*({name: 1.0} for name in self.manifest.adapters), *common_blends]:
            async with self.blends.adapter(weights) as adapter:
                if adapter:
                    await self._load(adapter, f"the adapter of {', '.join(weights)}")

    async def _load(self, adapter: KeyedAdapter, description: str) -> None:
        try:
            await self.client.add_lora(lora_request(adapter))
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise OptionError(f"vLLM cannot load {description}: {cause}") from error

    async def _score(self, kind: str | None) -> dict[int, float]:
        """Return the likeliest tokens' log-probabilities under the probe of `kind`, or none."""
        probe = None
        if kind is not None:
            probe = KeyedAdapter(f"probe of {kind}", self.manifest.probe(self.folder, kind))
            await self._load(probe, f"the {probe.key}")
        step = await self._step(PROMPT, probe, logprobs=TOP)
        return {token: entry.logprob for token, entry in step.outputs[0].logprobs[0].items()}

    async def _step(self, prompt: list[int], adapter: KeyedAdapter | None, **options: Any) -> Any:
        """Return vLLM's output for one greedy token after a prompt."""
        params = SamplingParams(temperature=0.0, max_tokens=1, detokenize=False, **options)
        async with aclosing(self._outputs(prompt, params, adapter)) as outputs:
            return [output async for output in outputs][-1]

    def _outputs(
        self, prompt: list[int], params: SamplingParams, adapter: KeyedAdapter | None
    ) -> Any:
        tokens = {"type": "token", "prompt_token_ids": list(prompt)}
        request = lora_request(adapter) if adapter else None
        return self.client.generate(tokens, params, uuid.uuid4().hex, lora_request=request)

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        self._check_options(generation)
        matcher = None if generation.grammar is None else Matcher(generation.grammar)
        async with (
            self._adapter(generation) as adapter,
            aclosing(
                self._outputs(generation.prompt, sampling_params(generation), adapter)
            ) as outputs,
        ):
            async for output in outputs:
                if (written := output.outputs[0]).finish_reason in ("abort", "error"):
                    raise RuntimeError("vLLM gave up the request.")
                for at, token in enumerate(written.token_ids):
                    # If its own matcher fails, vLLM ends the answer as if it were whole.
                    if matcher is not None:
                        matcher.take(token)
                    if generation.logprobs is not None:
                        token = _scored(token, written.logprobs[at], generation.logprobs)
                    yield token

    async def score(self, generation: Generation, positions: list[int]) -> list[ScoredToken]:
        """Score a prompt in one pass, or else with a request for each token.

        vLLM applies an adapter of the head only at the positions from which it samples.
        """
        self._check_options(generation)
        prompt, count = generation.prompt, generation.logprobs or 0
        async with self._adapter(generation) as adapter:
            if HEAD not in self.manifest.probes:
                end = positions[-1] + 1
                found = await self._step(prompt[:end], adapter, prompt_logprobs=count)
                return [_scored(prompt[at], found.prompt_logprobs[at], count) for at in positions]

            async def forced(at: int) -> ScoredToken:
                options = {"logprobs": count, "allowed_token_ids": [prompt[at]]}
                found = await self._step(prompt[:at], adapter, **options)
                return _scored(prompt[at], found.outputs[0].logprobs[0], count)

            scored: list[ScoredToken] = []
            for start in range(0, len(positions), POSITIONS_AT_ONCE):
                scored += await all_of([*map(forced, positions[start : start + POSITIONS_AT_ONCE])])
            return scored

    def _check_options(self, generation: Generation) -> None:
        """Refuse a field that vLLM's flags would give another meaning, or make fatal."""
        config = self.client.vllm_config
        # It rewinds the generator of a prompt that is read in parts, which fails on a CPU.
        is_seeded = generation.seed is not None and generation.settings["do_sample"]
        on_cpu = config.device_config.device_type == "cpu"
        if is_seeded and on_cpu and config.scheduler_config.enable_chunked_prefill:
            raise field_error("seed", "On a CPU, it needs vLLM's --no-enable-chunked-prefill.")
        if generation.grammar is not None:
            backend = config.structured_outputs_config.backend
            if not backend.startswith(GRAMMAR_BACKEND):
                message = (
                    f"It needs vLLM's structured outputs to have the backend {GRAMMAR_BACKEND}."
                )
                raise field_error(generation.grammar.param, message)
        is_scored = generation.logprobs is not None
        if is_scored and self.client.model_config.logprobs_mode != "raw_logprobs":
            raise field_error("logprobs", "It needs vLLM's --logprobs-mode to be raw_logprobs.")

    @asynccontextmanager
    async def _adapter(self, generation: Generation) -> AsyncIterator[KeyedAdapter | None]:
        """Yield a generation's adapter, and turn vLLM's refusals during the block into ours."""
        try:
            async with self.blends.adapter(generation.adapter_scales(TITLE)) as adapter:
                yield adapter
        except GracefulHTTPError as error:
            raise HTTPException(error.http_status, str(error)) from error
        except VLLMValidationError as error:
            raise OptionError(f"vLLM refuses the request: {error}") from error

    def close(self) -> None:
        # vLLM may not yet have heard that the last request was abandoned.
        time.sleep(RELEASE_SECONDS)
        self.blends.close()


def _scored(token: int, logprobs: dict[int, Any], count: int) -> ScoredToken:
    """Return a token with its scores. vLLM lists it among the likeliest, even if it is not."""
    pairs = sorted(((t, entry.logprob) for t, entry in logprobs.items()), key=lambda p: -p[1])
    return ScoredToken(token, logprobs[token].logprob, pairs[:count])
