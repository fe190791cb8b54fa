"""Ask vLLM's engine client for the tokens of an answer."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from typing import Any

from starlette.exceptions import HTTPException
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from mediator_hf.exporting.vllm_format import MAX_BIASES
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.api.errors import field_error
from mediator_hf.serving.concurrency import all_of
from mediator_hf.serving.engines.engine import Generation, ScoredToken
from mediator_hf.serving.engines.probing import PROMPT, TOP, check_adapted
from mediator_hf.serving.export_preparation import token_biases
from mediator_hf.serving.structured.grammar import Matcher

from .expert_store import ExpertStore
from .tickets import NAME_PREFIX, PROBE_PREFIX, Ticket

TITLE = "vLLM"
# This is vLLM's name for llguidance, in whose language our grammars are.
GRAMMAR_BACKEND = "guidance"
POSITIONS_AT_ONCE = 32

# vLLM adds the centre's end tokens, and its worker stops if there are then more than 128.
MAX_END_TOKENS = 64
# vLLM hears of an abandoned request a little later, and stops if its experts have gone by then.
RELEASE_SECONDS = 2.0
# A route that is forgotten gets a new number, and so loses only its cached prompts.
REMEMBERED_ROUTES = 4096
SERIALS = itertools.count()


@lru_cache(REMEMBERED_ROUTES)
def lora_request(ticket: str, server: int, servers: int) -> LoRARequest:
    """Return the adapter that stands for a ticket, in one of vLLM's API `servers`.

    vLLM tells a batch's adapters apart by a number of 31 bits. Hashes would collide at times, so
    each server counts through numbers of its own.
    """
    number = next(SERIALS) % ((2**31 - 1) // servers) * servers + server + 1
    return LoRARequest(f"{NAME_PREFIX}{number}", number, ticket)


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
    """The engine in front of vLLM's `client`, for one version's `experts`."""

    def __init__(self, client: Any, experts: ExpertStore) -> None:
        self.client, self.experts = client, experts

    async def check_probes(self) -> None:
        """Refuse a vLLM in which some kind of module never gets its deltas."""
        await check_adapted(TITLE, self.experts.capacity.kinds, self._score)

    async def _score(self, kind: str | None) -> dict[int, float]:
        """Return the likeliest tokens' log-probabilities under the probe of `kind`, or none."""
        probe = None if kind is None else Ticket("", {PROBE_PREFIX + kind: [1.0]})
        # With a prime number of tokens, a worker takes no other axis for theirs.
        step = await self._step([*PROMPT, PROMPT[0]], probe, logprobs=TOP)
        return {token: entry.logprob for token, entry in step.outputs[0].logprobs[0].items()}

    async def _step(self, prompt: list[int], ticket: Ticket | None, **options: Any) -> Any:
        """Return vLLM's output for one greedy token after a prompt."""
        params = SamplingParams(temperature=0.0, max_tokens=1, detokenize=False, **options)
        async with aclosing(self._outputs(prompt, params, ticket)) as outputs:
            return [output async for output in outputs][-1]

    def _outputs(self, prompt: list[int], params: SamplingParams, ticket: Ticket | None) -> Any:
        tokens = {"type": "token", "prompt_token_ids": list(prompt)}
        parallel = self.client.vllm_config.parallel_config
        servers = max(parallel._api_process_rank, 0), parallel._api_process_count
        request = lora_request(ticket.text(), *servers) if ticket else None
        return self.client.generate(tokens, params, uuid.uuid4().hex, lora_request=request)

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        self._check_options(generation)
        matcher = None if generation.grammar is None else Matcher(generation.grammar)
        async with (
            self._ticket(generation) as ticket,
            aclosing(
                self._outputs(generation.prompt, sampling_params(generation), ticket)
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

        vLLM says whose states the head is given only at the positions from which it samples.
        """
        self._check_options(generation)
        prompt, count = generation.prompt, generation.logprobs or 0
        async with self._ticket(generation) as ticket:
            if self.experts.capacity.head is None:
                end = positions[-1] + 1
                found = await self._step(prompt[:end], ticket, prompt_logprobs=count)
                return [_scored(prompt[at], found.prompt_logprobs[at], count) for at in positions]

            async def forced(at: int) -> ScoredToken:
                options = {"logprobs": count, "allowed_token_ids": [prompt[at]]}
                found = await self._step(prompt[:at], ticket, **options)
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
    async def _ticket(self, generation: Generation) -> AsyncIterator[Ticket | None]:
        """Yield a generation's ticket, and turn vLLM's refusals during the block into ours."""
        ticket = await self.experts.ticket(generation.adapter_scales(TITLE))
        try:
            yield ticket
        except GracefulHTTPError as error:
            raise HTTPException(error.http_status, str(error)) from error
        except VLLMValidationError as error:
            raise OptionError(f"vLLM refuses the request: {error}") from error

    def close(self) -> None:
        # vLLM may not yet have heard that the last request was abandoned.
        time.sleep(RELEASE_SECONDS)
        self.experts.close()


def _scored(token: int, logprobs: dict[int, Any], count: int) -> ScoredToken:
    """Return a token with its scores. vLLM lists it among the likeliest, even if it is not."""
    pairs = sorted(((t, entry.logprob) for t, entry in logprobs.items()), key=lambda p: -p[1])
    return ScoredToken(token, logprobs[token].logprob, pairs[:count])
