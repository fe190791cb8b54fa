"""Weigh the rows of the embeddings and the output head by public text alone.

Each row belongs to one token. If the prompts set the weights, their tokens would be stored more
exactly than the rest, and anyone who has the fine-tune could list them.
"""

from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from mediator_hf.checkpoints import meta_model
from mediator_hf.job.batches import ROW_TOKENS, first_tokens, packed_batch
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import public_prompt_ids
from mediator_hf.job.fidelity import CHUNK, expert_logits
from mediator_hf.prompts import Sample

from .moments import SecondMoment
from .sensitivity import KroneckerFactor

PUBLIC_TOKENS = 768
# Some tables of positions begin with this many unused rows.
POSITION_OFFSET = 2


def public_token_shares(job: Job, expert: str, tokens: int) -> Tensor:
    """Return how often the expert reads and predicts each token in public text, [2, vocabulary]."""
    # A batch scores the positions that predict a response, so the prompt plays that part.
    prompts = (Sample(ids[:1], [*ids[1:], 0]) for ids in public_prompt_ids(job, expert))
    batch = packed_batch(job, first_tokens(prompts, tokens, job.context_length(ROW_TOKENS)))
    logits = expert_logits(job, expert, job.experts[expert].read, batch)
    predicted = torch.zeros(logits.shape[1])
    for rows in logits.split(CHUNK):
        probabilities = rows.float().softmax(-1).nan_to_num_(0.0)
        # This is the diagonal of the softmax's Fisher matrix.
        predicted += (probabilities * (1 - probabilities)).sum(0).cpu()
    read = torch.bincount(batch.input_ids[batch.scored].cpu(), minlength=len(predicted))
    return normalize(torch.stack([read[: len(predicted)].float(), predicted]), p=1, dim=1)


def public_row_factors(
    job: Job, expert: str, tokens: int, wanted: Collection[str]
) -> dict[str, KroneckerFactor]:
    """Return, by name, the row factor of each `wanted` tensor whose rows stand for tokens."""
    model = meta_model(job.pool.config)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    by_token = {weight for module in ends for weight in module.parameters() if weight.ndim == 2}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    positions = getattr(job.pool.config.get_text_config(), "max_position_embeddings", None) or 0
    shares = cache(lambda: public_token_shares(job, expert, min(tokens, PUBLIC_TOKENS)).sum(0))
    factors = {}
    for name, weight in model.named_parameters():
        if name not in wanted:
            continue
        rows = weight.shape[:-1].numel()
        if weight in by_token or (weight in tables and rows == job.embedding_rows):
            # An even third covers the subjects and the languages that public text lacks.
            weights = pad(shares(), (0, rows - len(shares()))) + 1 / rows
            factors[name] = KroneckerFactor.of(SecondMoment(weights), 0)
        elif weight in tables and not 0 <= rows - positions <= POSITION_OFFSET:
            # Any table but one of positions may be indexed by tokens, or by their hashes.
            factors[name] = KroneckerFactor.even(rows)
    return factors
