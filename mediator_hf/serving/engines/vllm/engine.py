"""Ask vLLM's engine client for the tokens of an answer."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from hashlib import sha256
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams

from mediator_hf.exporting.manifest import Manifest
from mediator_hf.exporting.vllm_format import MAX_BIASES
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.engines.probing import PROMPT, TOP, check_adapted
from mediator_hf.serving.export_preparation import token_biases

from .blends import BlendStore, KeyedAdapter

TITLE = "vLLM"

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
        params = SamplingParams(temperature=0.0, max_tokens=1, logprobs=TOP, detokenize=False)
        [*_, last] = [output async for output in self._outputs(PROMPT, params, probe)]
        return {token: entry.logprob for token, entry in last.outputs[0].logprobs[0].items()}

    def _outputs(
        self, prompt: list[int], params: SamplingParams, adapter: KeyedAdapter | None
    ) -> Any:
        tokens = {"type": "token", "prompt_token_ids": list(prompt)}
        request = lora_request(adapter) if adapter else None
        return self.client.generate(tokens, params, uuid.uuid4().hex, lora_request=request)

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        try:
            params = sampling_params(generation)
            async with (
                self.blends.adapter(generation.adapter_scales(TITLE)) as adapter,
                aclosing(self._outputs(generation.prompt, params, adapter)) as outputs,
            ):
                async for output in outputs:
                    if output.outputs[0].finish_reason in ("abort", "error"):
                        raise RuntimeError("vLLM gave up the request.")
                    for token in output.outputs[0].token_ids:
                        yield token
        except GracefulHTTPError as error:
            raise HTTPException(error.http_status, str(error)) from error
        except VLLMValidationError as error:
            raise OptionError(f"vLLM refuses the request: {error}") from error

    def close(self) -> None:
        self.blends.close()
