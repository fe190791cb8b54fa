"""Send each answer to the continuous batch, or else to a separate call of generate()."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.paging import PagedExperts
from mediator_hf.serving.engines.engine import Generation, ScoredToken

from .backbone import Backbone, experts_of
from .batcher import Batcher, CannotBatchError
from .scoring import score_prompt
from .sequence import Output, Sequence
from .solo import pass_on_logits, write_alone

# Enough that a short answer seldom waits for long ones. Each has a KV cache of its own.
SOLO_THREADS = 64


class TransformersEngine:
    """The engine that runs a loaded merge.

    `cache_tokens` sizes the batch's KV cache, and 0 turns batching off. `summary` is a sentence
    that says how requests will run.
    """

    def __init__(
        self, model: MediatorForCausalLM, tokenizer: Any, cache_tokens: int | None = None
    ) -> None:
        self.backbone, self.tokenizer = Backbone(model), tokenizer
        self.backbone.warm_up()
        self.threads = ThreadPoolExecutor(SOLO_THREADS, "generate")
        # Prompts are scored in turn, since each keeps the logits of many positions.
        self.scorer = ThreadPoolExecutor(1, "score")
        self.hook = self.backbone.model.register_forward_hook(pass_on_logits)
        self.live: set[Sequence] = set()
        self.batcher: Batcher | None = None
        try:
            if cache_tokens == 0:
                raise CannotBatchError("the KV cache's size is 0")
            self.batcher = Batcher(self.backbone, cache_tokens, self._run_alone)
            size = self.batcher.cache_tokens
            self.summary = f"Requests are batched continuously, with a KV cache of {size} tokens."
        except CannotBatchError as reason:
            self.summary = f"Requests are not batched, because {reason}."

    def _run_alone(self, sequence: Sequence) -> None:
        if sequence.over:
            sequence.release()
            return
        writing = self.threads.submit(write_alone, self.backbone, self.tokenizer, sequence)
        writing.add_done_callback(lambda _: sequence.release())

    async def _hold_experts(self, generation: Generation) -> Callable[[], object]:
        """Wait until a route's experts are in memory, and return what lets go of them.

        It is the request that waits, so the threads that compute never do.
        """
        if not isinstance(experts := self.backbone.merge.experts, PagedExperts):
            return lambda: None
        claim = experts.claim(experts_of(generation.route))
        try:
            if not claim.ready.done():
                await asyncio.wrap_future(claim.ready)
            claim.ready.result()
        except BaseException:
            claim.release()
            raise
        return claim.release

    async def generate(self, generation: Generation) -> AsyncGenerator[int, None]:
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[Output]()

        def send(output: Output) -> None:
            # The loop closes before the engine does.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        sequence = Sequence(generation, self.backbone.device, send)
        sequence.release = await self._hold_experts(generation)
        self.live.add(sequence)
        try:
            if self.batcher and self.batcher.takes(sequence):
                self.batcher.add(sequence)
            else:
                self._run_alone(sequence)
            while (output := await outputs.get()) is not None:
                if isinstance(output, Exception):
                    raise output
                yield output
        finally:
            sequence.over = True
            self.live.discard(sequence)

    async def score(self, generation: Generation, positions: list[int]) -> list[ScoredToken]:
        release = await self._hold_experts(generation)
        scoring = self.scorer.submit(score_prompt, self.backbone, generation, positions)
        scoring.add_done_callback(lambda _: release())
        return await asyncio.wrap_future(scoring)

    def close(self) -> None:
        for sequence in list(self.live):
            sequence.end(RuntimeError("The server is shutting down."))
        if self.batcher:
            self.batcher.close()
        self.threads.shutdown()
        self.scorer.shutdown(cancel_futures=True)
        self.hook.remove()
        if isinstance(experts := self.backbone.merge.experts, PagedExperts):
            experts.unload()
