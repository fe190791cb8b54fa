"""Work out a model's predictions along given continuations of a prompt."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mediator_hf.runtime.kv_cache import cache_in
from mediator_hf.runtime.routes import RouteRequest

# A token that a model rules out must not make a whole task's score infinite.
LOWEST_LOG_PROBABILITY = -100.0


def _run(model: PreTrainedModel, rows: Sequence[list[int]], keep: int, **options: Any) -> Any:
    """Run the rows, and keep the last `keep` logits. Padding on the right changes no others."""
    longest = max(map(len, rows))
    ids = torch.tensor([row + [0] * (longest - len(row)) for row in rows], device=model.device)
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        options["logits_to_keep"] = keep
    output = model(input_ids=ids, **options)
    output.logits = output.logits[:, -keep:]
    return output


def _from_shared_cache(
    model: PreTrainedModel, prompt: list[int], continuations: Sequence[list[int]], **options: Any
) -> Tensor | None:
    """Return the logits [continuations, tokens + 1, vocabulary], having run the prompt once.

    The result is None for a model with a recurrent state, which cannot be shared in this way.
    """
    opening = _run(model, [prompt], 1, use_cache=True, **options)
    cache, count = cache_in(opening), len(continuations)
    kinds = {type(layer) for layer in getattr(cache, "layers", ())}
    if not kinds or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return None
    cache.batch_repeat_interleave(count)
    options[next(name for name in opening if opening[name] is cache)] = cache
    rest = _run(model, continuations, max(map(len, continuations)), use_cache=True, **options)
    return torch.cat([opening.logits.expand(count, -1, -1), rest.logits], 1)


@torch.no_grad()
def predictions(
    model: PreTrainedModel,
    prompt: list[int],
    continuations: Sequence[list[int]],
    route: RouteRequest | None = None,
) -> list[Tensor]:
    """Return log-probabilities [length + 1, vocabulary] for each continuation.

    They are those before each of its tokens, and after the last. A router sees only the prompt.
    """
    if route is None and model.config.model_type == "mediator":
        route = model.route(torch.tensor([prompt], device=model.device))
    routed = {} if route is None else {"route": route}
    longest = max(map(len, continuations))
    causal = route is not None or type(model).__module__.startswith("transformers.")
    logits = None
    if longest and (len(continuations) > 1 or not causal):
        logits = _from_shared_cache(model, prompt, continuations, **routed)
    if logits is None:
        rows = [prompt + continuation for continuation in continuations]
        logits = _run(model, rows, longest + 1, use_cache=False, **routed).logits
    return [
        row[: len(continuation) + 1].float().log_softmax(-1).clamp_(min=LOWEST_LOG_PROBABILITY)
        for row, continuation in zip(logits, continuations, strict=True)
    ]


def log_likelihood(predicted: Tensor, tokens: list[int]) -> float:
    """Sum the log-probabilities that `predictions` gave to a continuation's tokens."""
    return float(predicted[range(len(tokens)), tokens].sum())
