"""Work out the log-probabilities of a prompt's tokens, and of the token that was just written."""

import inspect
from bisect import bisect_left

import torch
from torch import Tensor

from mediator_hf.serving.engines.engine import Generation, ScoredToken
from mediator_hf.serving.pausing import PAUSES

from .backbone import Backbone

# One pass keeps at most this many logits. A longer prompt is read again for the next positions.
MOST_LOGITS = 2**27


def scored(token: int, logprobs: Tensor, count: int) -> ScoredToken:
    """Return a token with its entry of `logprobs` [vocabulary], and the `count` largest."""
    top = logprobs.topk(min(count, len(logprobs)))
    likeliest = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return ScoredToken(token, float(logprobs[token]), likeliest)


@torch.no_grad()
def score_prompt(
    backbone: Backbone, generation: Generation, positions: list[int]
) -> list[ScoredToken]:
    """Return the prompt's tokens at these ascending positions, scored by the tokens before them."""
    prompt, found = generation.prompt, list[ScoredToken]()
    most_rows = max(MOST_LOGITS // backbone.text_config.vocab_size, 1)
    keeps_some = "logits_to_keep" in inspect.signature(backbone.model.forward).parameters
    while rest := positions[len(found) :]:
        some = rest[: bisect_left(rest, rest[0] + most_rows)]
        rows = some[-1] - some[0] + 1
        options = {"logits_to_keep": rows} if keeps_some else {}
        context = backbone.context(generation.route, generating=False)
        with backbone.running(context), PAUSES.computing():
            ids = torch.tensor([prompt[: some[-1]]], device=backbone.device)
            logits = backbone.model(input_ids=ids, use_cache=False, **options).logits[0, -rows:]
        for at in some:
            logprobs = logits[at - some[0]].float().log_softmax(0)
            found.append(scored(prompt[at], logprobs, generation.logprobs or 0))
    return found
