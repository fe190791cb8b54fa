"""Drive transformers' continuous batching one step at a time, with a route for each sequence.

It has no public hook for that, so all that depends on its internals is in this file. Its scheduler,
paged cache and packing are used as they are; the forward pass and sampling are ours.
"""

import copy
import struct
from collections.abc import Callable
from itertools import accumulate, compress
from typing import Any

import torch
import transformers
from torch import Tensor

from mediator_hf.runtime.route_context import upload
from mediator_hf.runtime.routes import Route
from mediator_hf.serving.engines.transformers import attention

from .backbone import Backbone, experts_of
from .sequence import Sequence

# Prefixes are shared in whole pages.
PAGE_TOKENS = 32
SALT_TOKENS = 8


def salted(tokens: list[int], key: bytes) -> list[int]:
    """Return the tokens as the prefix cache should see them under a route's 32-byte `key`.

    A page's hash covers its tokens and the page before, so changing the first few tokens keeps all
    of a route's pages apart from other routes'.
    """
    salt = struct.unpack(f"{SALT_TOKENS}i", key)
    return [token ^ word for token, word in zip(tokens, salt, strict=False)] + tokens[SALT_TOKENS:]


class PagedBatch:
    """A batch over a paged KV cache, for use by one thread.

    A sequence is in it from `add` until `remove`. transformers knows each by a name, which
    `sequences` and `names` map both ways. `scheduled` holds those of the latest step.
    """

    def __init__(self, backbone: Backbone, cache_tokens: int, step_tokens: int) -> None:
        self.backbone, model = backbone, backbone.model
        config = transformers.ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=-(-cache_tokens // PAGE_TOKENS),
            max_batch_tokens=step_tokens,
            # The other half of a step is then always free for prompts.
            max_requests_per_batch=step_tokens // 2,
            auto_switch_to_flash=False,
            # Its graphs would hold its own forward pass, and not ours.
            use_cuda_graph=False,
            use_async_batching=False,
        )
        self.attention = model.config._attn_implementation
        try:
            idle = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
            self.manager = model.init_continuous_batching(idle, config)
            self.manager.warmup()
        finally:
            # The router and generate() run the same model, and need its usual masks.
            self.restore_attention()
        self.processor = self.manager.batch_processor
        self.sequences: dict[str, Sequence] = {}
        self.names: dict[Sequence, str] = {}
        self.scheduled: list[Sequence] = []
        self.context: Any = None
        # What the context was last told, and the positions that the head then sees.
        self.routed: Any = None
        self.positions: Tensor | None = None
        self.added = 0
        self.hooks_called: set[str] = set()
        self._keep_routes_apart(self.processor.cache)
        self._put_short_prompts_first(self.processor.scheduler)
        if self.attention == "sdpa" and backbone.device.type == "cpu":
            model.set_attn_implementation(attention.NAME)

    def restore_attention(self) -> None:
        """Give the model back the attention function that it was loaded with."""
        if self.backbone.model.config._attn_implementation != self.attention:
            self.backbone.model.set_attn_implementation(self.attention)

    def _keep_routes_apart(self, cache: Any) -> None:
        """Salt the tokens that the prefix cache looks up, and those that it stores."""
        search, mark = cache.search_prefix_match, cache.mark_complete_blocks

        def salted_for(name: str, tokens: list[int]) -> list[int]:
            return salted(tokens, self.backbone.cache_key(self.sequences[name].generation.route))

        def search_prefix_match(name: str, prompt: list[int]) -> int:
            self.hooks_called.add("search")
            return search(name, salted_for(name, prompt))

        def mark_complete_blocks(state: Any, blocks: Any) -> None:
            if blocks:
                self.hooks_called.add("mark")
                tokens, state = state.initial_tokens + state.generated_tokens, copy.copy(state)
                state.initial_tokens = salted_for(state.request_id, tokens)
                state.generated_tokens = []
                mark(state, blocks)

        cache.search_prefix_match = search_prefix_match
        cache.mark_complete_blocks = mark_complete_blocks

    @property
    def routes_are_apart(self) -> bool:
        """True if the salt is in force, which shows only once a page has been filled.

        A later transformers might bypass the hooks.
        """
        return not self.processor.cache.use_prefix_sharing or len(self.hooks_called) == 2

    @staticmethod
    def _put_short_prompts_first(scheduler: Any) -> None:
        """Sort waiting prompts by length, or a long one would fill every step until it was read."""
        process = scheduler._process_candidates
        scheduler._process_candidates = lambda states, *rest, **named: process(
            sorted(states, key=lambda state: len(state.remaining_prefill_tokens)), *rest, **named
        )

    def add(self, sequence: Sequence) -> None:
        self.added += 1
        name = str(self.added)
        self.sequences[name], self.names[sequence] = sequence, name
        ends, remaining = sequence.generation.end_tokens, sequence.remaining
        self.manager.add_request(sequence.tokens, name, remaining, eos_token_id=ends)

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[name := self.names.pop(sequence)]
        self.manager.cancel_request(name)
        # A full cache sets this, and only a request that ends by itself would clear it.
        self.processor.scheduler.block_new_requests = False
        # An expert that has left the batch may be dropped, so no plan may hold its deltas.
        staying = {expert for other in self.names for expert in experts_of(other.generation.route)}
        if self.context and not staying.issuperset(self.context.chosen):
            self.context.drop_plans()

    def step(self, choose: Callable[[list[Sequence], Tensor], list[int]]) -> None:
        """Run one forward pass, and let `choose` pick the tokens of the sequences that are due one,
        from their scores [sequences, vocabulary]."""
        self.scheduled = []
        if self.processor.prepare_next_batch():
            buffers = self.processor.inputs_and_outputs
            entries = buffers.requests_in_batch
            self.scheduled = [self.sequences[entry.state.request_id] for entry in entries]
            is_due = [entry.has_new_token for entry in entries]
            self._route([entry.query_length for entry in entries], is_due)
            scores = self._forward(buffers.get_model_kwargs())
            tokens = choose([*compress(self.scheduled, is_due)], scores) if any(is_due) else []
            buffers.output_ids[0, : len(tokens)] = upload(torch.tensor(tokens), scores.device)
            self.processor.update_batch()
        outputs = self.manager.output_router.output_queue
        while not outputs.empty():
            if (output := outputs.get()).error and output.request_id in self.sequences:
                self.scheduled = [self.sequences[output.request_id]]
                raise RuntimeError(output.error)

    def _route(self, lengths: list[int], is_due: list[bool]) -> None:
        """Give the context the routes of the scheduled sequences, unless it has them already."""
        names = [self.names[sequence] for sequence in self.scheduled]
        if self.routed == (names, lengths, is_due):
            return
        route = Route.joined([sequence.generation.route for sequence in self.scheduled])
        # The head must see some position, even if no sequence is due a token.
        positions = [end - 1 for end in compress(accumulate(lengths), is_due)] or [0]
        self.context = self.context or self.backbone.context(route)
        self.context.set_routes(route, lengths, positions)
        self.positions = upload(torch.tensor(positions), self.backbone.device)
        self.routed = names, lengths, is_due

    def _forward(self, inputs: dict[str, Any]) -> Tensor:
        """Return the scores [positions, vocabulary] of the packed row."""
        # The mask says the same, and transformers would put this in the config for the length of
        # the pass, where the router and generate() would find it from their threads.
        inputs.pop("is_causal", None)
        with self.backbone.running(self.context):
            output = self.backbone.model(**inputs, logits_to_keep=self.positions)
        return output.logits[0].float()

    def clear(self) -> None:
        """Forget every sequence, and every cached page: a failed step leaves some half written."""
        for queue in (self.manager.input_queue, self.manager.output_router.output_queue):
            while not queue.empty():
                queue.get()
        self.processor.reset()
        self.processor.cache.reset()
        if self.context:
            self.context.drop_plans()
        self.sequences, self.names, self.scheduled = {}, {}, []
        self.context = self.routed = None
