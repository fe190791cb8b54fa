"""Estimate the size, memory, disk and time that a merge needs."""

import torch
from transformers import PreTrainedConfig

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.job.batches import BATCH_TOKENS
from mediator_hf.job.work import probed_rates
from mediator_hf.options import MergeOptions
from mediator_hf.recipe_table import recipe_class
from mediator_hf.repository.storage.shards import shard_limit

# Python, torch and transformers take this much before any weights are read.
RUNTIME_BYTES = 600_000_000


def output_bytes(options: MergeOptions, metadata: InputMetadata) -> int:
    extra = recipe_class(options.recipe).extra_size(options, metadata)
    return round(metadata.model_bytes * (1 + extra))


def working_memory(
    options: MergeOptions, config: PreTrainedConfig, layer_bytes: int, has_text: bool = True
) -> int:
    """Return the bytes for the largest layer and for one batch of calibration.

    Caches are not counted, since they take only what is free.
    """
    text = config.get_text_config()
    tokens = min(options.calibration_tokens or BATCH_TOKENS, BATCH_TOKENS)
    per_token = text.vocab_size + text.hidden_size * (text.num_hidden_layers + 60)
    batch_bytes = 4 * tokens * per_token if has_text else 0
    return RUNTIME_BYTES + 6 * layer_bytes + batch_bytes


def memory_bytes(options: MergeOptions, metadata: InputMetadata) -> int:
    """Return the peak: working memory, one shard, and any whole models that the recipe holds."""
    held = metadata.model_bytes * recipe_class(options.recipe).extra_memory(options)
    has_text = bool(options.prompts or options.describe)
    working = working_memory(options, metadata.config, metadata.largest_layer_bytes, has_text)
    return working + shard_limit(metadata.model_bytes) + round(held)


def disk_bytes(options: MergeOptions, metadata: InputMetadata) -> int:
    """Return the bytes of the output and of the recipe's scratch files."""
    scratch = metadata.model_bytes * recipe_class(options.recipe).scratch_size(options, metadata)
    # Tuning writes a second copy, which then takes the place of the first.
    return (2 if options.tune else 1) * output_bytes(options, metadata) + round(scratch)


def seconds(options: MergeOptions, metadata: InputMetadata, device: torch.device) -> list[float]:
    """Return the time for short fine-tunes and for long ones, as only weights tell them apart."""
    rates, recipe = probed_rates(device), recipe_class(options.recipe)
    stages = (recipe.work(options, metadata, is_long).values() for is_long in (False, True))
    return [sum(work.seconds(rates) for work in works) for works in stages]
