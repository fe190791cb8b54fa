"""Count the work of tuning, to divide the progress bar and to estimate time and memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mediator_hf.checkpoints import meta_model
from mediator_hf.job.work import COPIES_PER_READ, Sizes, Work, duration
from mediator_hf.merging.needs import RUNTIME_BYTES
from mediator_hf.runtime.paging import MOST_LOADED_AT_ONCE

from .measuring import GRADIENT_ROW_TOKENS, WRITING_TOKENS, writing_batches
from .options import TuneOptions
from .search import MOST_TRIED, RANKING_STEPS, SCALES, SPARE_EXPERTS, probe_rows
from .task import STEP_TOKENS, Task, tokens_in

# A second finalist is judged only if that takes fewer operations than this, or a few minutes.
SPARE_OPERATIONS = 2e13
# A gradient costs this many forward passes, since it goes to the weights too.
GRADIENT_PASSES = 3
# Padding, long answers and gaps in the heap make a batch take this much more than its rows.
SLACK = 1.5


def judging_tokens(task: Task) -> int:
    """Return about how many tokens it takes to measure one route on the held-out rows."""
    marking = sum(
        row.tokens + len(row.sample.response) * len(row.item.choices) for row in task.marked
    )
    return tokens_in(task.held_out) + marking


def _search_passes(experts: int, options: TuneOptions) -> tuple[int, int]:
    """Return how many plain candidates a search tries, and how many gradients it takes."""
    rankings = (experts > MOST_TRIED) + (experts > options.max_experts + SPARE_EXPERTS)
    return min(experts, MOST_TRIED) + len(SCALES) + 1, options.steps + RANKING_STEPS * rankings


def _search_tokens(task: Task, experts: int, options: TuneOptions) -> int:
    candidates, gradients = _search_passes(experts, options)
    return candidates * tokens_in(probe_rows(task)) + gradients * GRADIENT_PASSES * STEP_TOKENS


def judging_share(task: Task, options: TuneOptions) -> float:
    """Return the share of a topic's work that measuring one route takes."""
    tokens = judging_tokens(task)
    return tokens / (2 * tokens + _search_tokens(task, MOST_TRIED, options))


def finalists_within_reach(task: Task, parameters: int) -> int:
    return 2 if 2 * parameters * judging_tokens(task) <= SPARE_OPERATIONS else 1


def model_sizes(config: Any) -> Sizes:
    """Return the sizes of the model that has this stock config."""
    return Sizes.of_model(meta_model(config), config)


def topic_work(
    task: Task, sizes: Sizes, experts: int, options: TuneOptions, dtype: torch.dtype
) -> Work:
    """Return the work of tuning one topic of a model that has so many `experts`."""
    routes = 1 + finalists_within_reach(task, sizes.parameters)
    candidates, gradients = _search_passes(experts, options)
    tokens = _search_tokens(task, experts, options) + routes * judging_tokens(task)
    work = sizes.forward(tokens, quick=dtype == torch.bfloat16)
    # Each route is folded in, and each gradient is multiplied by the deltas.
    work += sizes.reading(2 * (routes + candidates + 2 * gradients))
    written = [row for row in task.marked if not row.item.choices]
    for batch in writing_batches(written):
        longest = max(len(written[index].sample.response) for index in batch)
        # However few rows are left, a step of decoding goes through all the weights.
        step = Work(entries=sizes.parameters / COPIES_PER_READ, calls=20 * sizes.tensors)
        work += step * (routes * min(task.max_new_tokens, longest + 1))
    return work


def memory_bytes(config: Any, stored_models: float, experts: int, dtype: torch.dtype) -> int:
    """Return the peak for a merge of so many `experts`, which is as large as `stored_models`."""
    sizes, text = model_sizes(config), config.get_text_config()
    layers, heads = getattr(text, "num_hidden_layers", 1), getattr(text, "num_attention_heads", 1)
    shared_keys = (getattr(text, "num_key_value_heads", None) or heads) / heads
    cache = WRITING_TOKENS * 2 * layers * sizes.width * shared_keys
    # A layer keeps about this many times its width for a token's backward pass.
    activations = GRADIENT_ROW_TOKENS * (26 * layers * sizes.width + 3 * sizes.vocabulary)
    # A head that is tied to the embedding has two gradients at once.
    head = 2 * sizes.width * sizes.vocabulary
    # Whole deltas take the working dtype. Of very many experts, only the routed ones are loaded.
    deltas = max(0.0, stored_models - 1) * min(1.0, MOST_LOADED_AT_ONCE / experts)
    entries = sizes.parameters * (1 + deltas) + SLACK * max(cache, activations) + head
    return round(RUNTIME_BYTES + entries * dtype.itemsize)


@dataclass
class TuningEstimate:
    """What a tuning is expected to need, as rough figures. `seconds` is the time on `device`."""

    topics: Sequence[str]
    new_topics: Sequence[str]
    memory_bytes: int
    disk_bytes: int
    device: str
    seconds: float

    def __str__(self) -> str:
        named = (f"{name} (new)" if name in self.new_topics else name for name in self.topics)
        return "\n".join(
            [
                f"The tasks pass every check that needs no weights. Topics: {', '.join(named)}",
                f"Expected memory: about {self.memory_bytes / 1e9:,.1f} GB",
                f"Expected disk: {self.disk_bytes / 1e6:,.1f} MB",
                f"Expected time on {self.device}, downloads aside: about {duration(self.seconds)}",
            ]
        )
