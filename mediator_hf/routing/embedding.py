"""Embed many texts for a job's router, with its encoder or with the centre's first layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mediator_hf.checkpoints.model.streaming import Reader, products_in, streamed_model
from mediator_hf.devices import CPU, SMALLEST_IN_BFLOAT16, has_native_bfloat16
from mediator_hf.job.context import Job
from mediator_hf.runtime.conversation_routing import Embed
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, SentenceEncoder
from mediator_hf.runtime.trained_router import TrainedRouter

# A router that reads with the centre runs one of its layers in this many.
DEPTH_DIVISOR = 7.5
MANY_TEXTS = 32


def reader_settings(job: Job, encoder: SentenceEncoder | None) -> dict[str, Any]:
    """Return the settings of a router that reads with the encoder, or else with the centre."""
    if encoder is not None:
        return {"width": encoder.vocabulary.shape[1], "layers": 0}
    return {
        "width": job.pool.config.hidden_size,
        "layers": max(1, int(len(job.layout.layers) / DEPTH_DIVISOR)),
        "window": job.context_length(MAX_TOKENS) - 1,
        # The first position soaks up attention and says little, so a neutral token takes it.
        "lead": job.pool.tokenizer.encode("\n")[:1] or [0],
    }


def encoder_states(encoder: SentenceEncoder, texts: list[str]) -> Tensor:
    """Embed hundreds of texts with unpacked weights, since the kernel suits only a few."""
    wide = encoder.vocabulary.shape[1] ** 2 >= SMALLEST_IN_BFLOAT16
    if not wide or len(texts) < MANY_TEXTS:
        return encoder(texts)
    with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bfloat16(CPU)):
        return encoder(texts, fast_kernels=False).float()


def embedding(job: Job, router: TrainedRouter, centre: Reader) -> Embed:
    """Return a function that embeds texts as the router will, but is quicker on many."""
    if router.encoder is not None:
        return partial(encoder_states, router.encoder)
    wide = router.settings["width"] ** 2 >= SMALLEST_IN_BFLOAT16
    dtype = job.quick_dtype if wide else torch.float32
    model = streamed_model(job.pool.config, centre, job.device, job.cache_bytes, dtype, wide)
    router.attach(model)

    def states(texts: list[str]) -> Tensor:
        with products_in(dtype, job.device):
            return router.centre_states(model, job.pool.tokenizer, job.device, texts)

    return states
