"""Write greedy answers in batches, and measure how fast a model writes."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from .answers import end_of_answer
from .models import LoadedModel
from .tasks import Item

# A repository's own sampling settings must not decide a score.
GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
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

    def decoded(rows: Tensor) -> list[tuple[str, int | None]]:
        texts = []
        for item, prompt, row in zip(items, prompts, rows.tolist(), strict=True):
            # Some tokenizers drop a leading space, which may be a program's indentation.
            before, whole = (
                loaded.tokenizer.decode(tokens, skip_special_tokens=True)
                for tokens in (prompt[-4:], prompt[-4:] + row)
            )
            text = whole[len(before) :]
            texts.append((text, end_of_answer(item, text)))
        return texts

    def finished(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        ends = [end is not None for _, end in decoded(ids[:, start:])]
        return torch.tensor(ends, device=ids.device)

    stopping = StoppingCriteriaList([finished])
    written = _generate(loaded, prompts, stopping_criteria=stopping, **options)
    return [text[:end] for text, end in decoded(written)]


def tokens_per_second(loaded: LoadedModel, prompt: list[int], **options: Any) -> float:
    """Time one row, with its routing and its prompt. Taking the best run leaves out the warm-up."""
    lengths = {"min_new_tokens": TIMED_TOKENS, "max_new_tokens": TIMED_TOKENS}
    seconds = []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        _generate(loaded, [prompt[-TIMED_PROMPT:]], **lengths, **options)
        seconds.append(time.perf_counter() - start)
    return TIMED_TOKENS / min(seconds)
