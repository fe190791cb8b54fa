"""Train the adapters of task_scores.py: python benchmarks/train_adapters.py DATA EXPERTS"""

import argparse
import random
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from pools import ADAPTERS, LARGE_BASE
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm
from train_pools import read_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from mediator_hf.demo.training import packed_steps
from mediator_hf.devices import best_device, has_native_bfloat16
from mediator_hf.runtime.scoring import IGNORED_LABEL

# It holds the `input_ids`, `labels` and `position_ids` of several examples, end to end.
PackedRow = dict[str, list[int]]

RANK, LEARNING_RATE = 16, 4e-4
# An adapter that is trained further starts at half the rate, the mean of its first schedule.
FURTHER_RATE = LEARNING_RATE / 2
STEPS, WARM_UP_STEPS, TOKENS_PER_STEP = 80, 5, 512
# Validation rows start this far from the end, so a larger set of them extends a smaller one.
FIRST_UNSEEN = 200


def answer_logits(model: Any, row: PackedRow, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the logits that predict a packed row's labelled tokens, and those tokens.

    They are shaped [labels, vocabulary] and [labels]. The head runs at no other position.
    """
    inputs = {key: torch.tensor([values], device=model.device) for key, values in row.items()}
    next_tokens = inputs.pop("labels")[0, 1:]
    places = (next_tokens != IGNORED_LABEL).nonzero()[:, 0]
    output = model(**inputs, logits_to_keep=places, use_cache=False, **options)
    return output.logits[0], next_tokens[places]


def train_adapter(
    base: Any,
    steps: Sequence[PackedRow],
    out: Path,
    rank: int,
    learning_rate: float,
    start: str | None = None,
) -> None:
    """Train an adapter in float32, with one packed row a step, and leave `base` as it was.

    A base in bfloat16 runs under autocast. `out` appears only once the adapter is finished.
    Training goes on from the adapter in the folder `start`, if that is given.
    """
    torch.manual_seed(0)
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    if start is None:
        model = get_peft_model(base, config)
    else:
        model = PeftModel.from_pretrained(base, start, is_trainable=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, WARM_UP_STEPS, len(steps))
    for row in tqdm(steps, out.name):
        with torch.autocast(base.device.type, torch.bfloat16, base.dtype == torch.bfloat16):
            logits, labels = answer_logits(model, row)
        cross_entropy(logits.float(), labels).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unfinished = out.with_name(f"{out.name}.unfinished")
    model.save_pretrained(unfinished)
    unfinished.rename(out)
    model.unload()


def quick_dtype() -> torch.dtype:
    return torch.bfloat16 if has_native_bfloat16(best_device()) else torch.float32


def unseen_rows(data: Path, name: str, count: int) -> list[dict[str, Any]]:
    """Return some of the last rows in the order of `packed_steps`, which no adapter gets to."""
    rows = read_rows(data, name)
    rows = random.Random(0).sample(rows, len(rows))
    return (rows[-FIRST_UNSEEN:] + rows[:-FIRST_UNSEEN][::-1])[:count]


def train(
    base: str, pairs: list[tuple[str, str]], out: Path, steps: int, start: str | None = None
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=quick_dtype()).to(best_device())
    rows = list(islice(packed_steps(pairs, tokenizer, TOKENS_PER_STEP, seed=0), steps))
    train_adapter(model, rows, out, RANK, LEARNING_RATE if start is None else FURTHER_RATE, start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experts", type=Path)
    parser.add_argument("names", nargs="*", default=ADAPTERS)
    parser.add_argument("--base", default=LARGE_BASE)
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    for name in arguments.names:
        if not (out := arguments.experts / name).exists():
            pairs = [(row["prompt"], row["response"]) for row in read_rows(arguments.data, name)]
            train(arguments.base, pairs, out, arguments.steps)


if __name__ == "__main__":
    main()
