"""Write greedy answers in batches, and measure how fast a model writes."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from mediator_hf.scoring.answers import GREEDY, answer_text
from mediator_hf.scoring.tasks import Item

from .models import LoadedModel

TIMED_PROMPT, TIMED_TOKENS, TIMED_RUNS = 32, 24, 3


def _generate(loaded: LoadedModel, prompts: Sequence[list[int]], **options: Any) -> Tensor:
    longest, device = max(map(len, prompts)), loaded.model.device
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(longest) >= torch.tensor([longest - len(p) for p in prompts])[:, None]
    # Finished rows are filled with a special token, which decoding drops.
    padding = next(iter(loaded.tokenizer.all_special_ids), 0)
    written = loaded.model.generate(
        ids.to(device),
        attention_mask=mask.long().to(device),
        pad_token_id=padding,
        **GREEDY,
        **options,
    )
    return written[:, longest:].cpu()


def write_answers(
    loaded: LoadedModel, items: Sequence[Item], prompts: Sequence[list[int]], **options: Any
) -> list[str]:
    """Return the answers to one batch of prompts. The `options` go to generate()."""
    start = max(map(len, prompts))

    def decoded(rows: Tensor) -> list[tuple[str, bool]]:
        triples = zip(items, prompts, rows.tolist(), strict=True)
        return [answer_text(loaded.tokenizer, *triple) for triple in triples]

    def finished(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        ends = [has_ended for _, has_ended in decoded(ids[:, start:])]
        return torch.tensor(ends, device=ids.device)

    stopping = StoppingCriteriaList([finished])
    written = _generate(loaded, prompts, stopping_criteria=stopping, **options)
    return [text for text, _ in decoded(written)]


def tokens_per_second(loaded: LoadedModel, prompt: list[int], **options: Any) -> float:
    """Time one row, with its routing and its prompt. Taking the best run leaves out the warm-up."""
    lengths = {"min_new_tokens": TIMED_TOKENS, "max_new_tokens": TIMED_TOKENS}
    seconds = []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        _generate(loaded, [prompt[-TIMED_PROMPT:]], **lengths, **options)
        seconds.append(time.perf_counter() - start)
    return TIMED_TOKENS / min(seconds)
