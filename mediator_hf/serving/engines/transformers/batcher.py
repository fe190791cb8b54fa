"""Keep a batch stepping in a thread, while sequences join and leave it."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue

import psutil
import torch
from torch import Tensor

from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.paging import PagedExperts
from mediator_hf.runtime.routes import resolve_route
from mediator_hf.serving.engines.engine import Generation
from mediator_hf.serving.pausing import PAUSES

from .backbone import Backbone
from .paged import PAGE_TOKENS, PagedBatch
from .sampler import Sampler, can_sample, next_tokens
from .sequence import Sequence

logger = logging.getLogger(__name__)


class CannotBatchError(Exception):
    """The model cannot run in a continuous batch. The message is the reason, as a clause."""


def default_cache_tokens(backbone: Backbone) -> int:
    """Return a modest size for the KV cache, where transformers would take most free memory."""
    config, device = backbone.text_config, backbone.device
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = 2 * config.num_hidden_layers * heads * width * backbone.model.dtype.itemsize
    if device.type == "cuda":
        return min(65536, torch.cuda.mem_get_info(device)[0] // 2 // token_bytes)
    return min(16384, psutil.virtual_memory().available // 4 // token_bytes)


def _longest(backbone: Backbone, cache_tokens: int) -> int:
    """Return the length at which a sequence must leave the batch.

    A longer one would crowd the others out of the cache, or change how they are computed.
    """
    config, longest = backbone.text_config, cache_tokens // 2
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length, the whole forward pass switches to other frequencies.
    if rope.get("rope_type") == "longrope":
        return min(longest, rope["original_max_position_embeddings"])
    return longest


def _check(batch: PagedBatch) -> None:
    """Run two prompts through two steps, and compare their scores with a plain forward pass.

    A model that ignores the packing may run without any error, so nothing else would show it.
    """
    backbone, found = batch.backbone, []
    size = backbone.text_config.vocab_size
    config = backbone.merge.config
    route = resolve_route(config.expert_names[0], config, 1)
    if isinstance(backbone.merge.experts, PagedExperts):
        # Any expert's file may be missing, which must not keep the others from being batched.
        route = replace(route, coefficients=0 * route.coefficients)

    def note(due: list[Sequence], scores: Tensor) -> list[int]:
        tokens = scores.argmax(-1).tolist()
        for sequence, row, token in zip(due, scores, tokens, strict=True):
            found.append((sequence.tokens, row))
            sequence.write(token)
        return tokens

    for length in (PAGE_TOKENS + 1, 5):
        prompt = [(size // 3 + length * place) % size for place in range(length)]
        generation = Generation(prompt, route, 2, [], {}, [], None)
        batch.add(Sequence(generation, backbone.device, lambda output: None))
    batch.step(note)
    batch.step(note)
    if len(found) != 4 or not batch.routes_are_apart:
        raise CannotBatchError("transformers' engine does not schedule or cache as expected")
    for tokens, scores in found:
        with backbone.running(backbone.context(route)):
            ids = torch.tensor([tokens], device=backbone.device)
            alone = backbone.model(input_ids=ids, use_cache=False).logits[0, -1].float()
        # The logits of hidden tokens are huge, and would swamp the rest.
        shown = alone > torch.finfo(torch.float16).min
        # Wide enough for rounding in 16 bits, and for quantisers that scale by the batch.
        if not (scores - alone)[shown].std() < 0.2 * alone[shown].std():
            raise CannotBatchError("the model computes other scores in a packed batch")
    batch.clear()


class Batcher:
    """The continuous batch and its thread. Making one raises CannotBatchError if it cannot run.

    `hand_over` is called with each sequence that leaves the batch, whether or not it is over.
    """

    def __init__(
        self, backbone: Backbone, cache_tokens: int | None, hand_over: Callable[[Sequence], object]
    ) -> None:
        if not backbone.on_one_device:
            raise CannotBatchError("the model is not on one device")
        if backbone.merge.config.irregular_tensors:
            raise CannotBatchError("some of its layers cannot keep packed requests apart")
        self.device, self.hand_over = backbone.device, hand_over
        try:
            self.cache_tokens = cache_tokens or default_cache_tokens(backbone)
            self.longest = _longest(backbone, self.cache_tokens)
            # A step's length is what a prompt adds to the others' wait for their next token.
            step_tokens = 256 if self.device.type == "cpu" else 1024
            self.batch = PagedBatch(backbone, self.cache_tokens, step_tokens)
            with ExitStack() as on_failure:
                on_failure.callback(self.batch.restore_attention)
                _check(self.batch)
                on_failure.pop_all()
        except CannotBatchError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise CannotBatchError(f"transformers' engine cannot run it here ({cause})") from error
        self.samplers: dict[Sequence, Sampler] = {}
        self.arrivals: SimpleQueue[Sequence | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="batch", daemon=True)
        self.thread.start()

    def takes(self, sequence: Sequence) -> bool:
        """Return whether the sequence's length and settings let it join the batch."""
        fits = sequence.length < self.longest and self.thread.is_alive()
        return fits and can_sample(sequence.generation.settings)

    def add(self, sequence: Sequence) -> None:
        """Let a sequence join at the next step. Any thread may call this."""
        self.arrivals.put(sequence)

    def close(self) -> None:
        self.arrivals.put(None)
        self.thread.join()
        self.batch.restore_attention()

    def _run(self) -> None:
        try:
            with torch.no_grad():
                while self._admit():
                    with PAUSES.computing():
                        self._step()
        finally:
            while not self.arrivals.empty():
                if sequence := self.arrivals.get():
                    self.hand_over(sequence)
            for sequence in self.samplers:
                self.hand_over(sequence)

    def _admit(self) -> bool:
        """Add the arrivals, waiting while there is no work. Return False if the server closes."""
        while not (self.samplers and self.arrivals.empty()):
            if (sequence := self.arrivals.get()) is None:
                return False
            try:
                self.samplers[sequence] = Sampler(sequence, self.device)
            except Exception as error:
                sequence.end(OptionError(f"generation_config: {error}"))
                self.hand_over(sequence)
            else:
                self.batch.add(sequence)
        return True

    def _step(self) -> None:
        """Run one forward pass, and then remove the sequences that have ended or grown too long."""
        try:
            self.batch.step(self._choose)
        except Exception:
            logger.exception("A batch failed. Each of its requests goes on alone.")
            self._recover()
        for sequence in list(self.samplers):
            if sequence.over or sequence.length >= self.longest:
                self.batch.remove(sequence)
                del self.samplers[sequence]
                self.hand_over(sequence)

    def _choose(self, due: list[Sequence], scores: Tensor) -> list[int]:
        """Write each sequence's next token from `scores` [rows, vocabulary], and return them."""
        tokens = next_tokens([self.samplers[sequence] for sequence in due], scores)
        for sequence, token in zip(due, tokens, strict=True):
            try:
                if isinstance(token, Exception):
                    raise token
                sequence.write(token)
            except Exception as error:
                sequence.end(error)
        return [0 if isinstance(token, Exception) else token for token in tokens]

    def _recover(self) -> None:
        """Hand over every sequence of a failed step, since nothing says which one broke it."""
        suspects = {*(self.batch.scheduled or self.samplers)}
        self.batch.clear()
        for sequence in list(self.samplers):
            if sequence.over or sequence in suspects:
                del self.samplers[sequence]
                self.hand_over(sequence)
            else:
                self.batch.add(sequence)
