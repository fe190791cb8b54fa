"""Run short full fine-tunes with the stock Trainer, for the demo and the benchmarks' pools."""

import itertools
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from mediator_hf.devices import best_device, has_native_bfloat16
from mediator_hf.repository.storage.staging import naming_full_disk
from mediator_hf.runtime.scoring import IGNORED_LABEL


def packed_steps(
    pairs: Sequence[tuple[str, str]], tokenizer: PreTrainedTokenizerBase, tokens: int, seed: int
) -> Iterator[dict[str, list[int]]]:
    """Yield endless rows of about `tokens` tokens. Restarted positions keep examples apart."""
    row: dict[str, list[int]] = {"input_ids": [], "labels": [], "position_ids": []}
    for prompt, response in itertools.cycle(random.Random(seed).sample(pairs, len(pairs))):
        question = tokenizer.encode(prompt)
        answer = [*tokenizer.encode(response, add_special_tokens=False), tokenizer.eos_token_id]
        length = len(question) + len(answer)
        if row["input_ids"] and len(row["input_ids"]) + length / 2 > tokens:
            yield row
            row = {key: [] for key in row}
        row["input_ids"] += question + answer
        row["labels"] += [IGNORED_LABEL] * len(question) + answer
        row["position_ids"] += range(length)


def fine_tune(
    base: str,
    pairs: Sequence[tuple[str, str]],
    out: Path,
    *,
    steps: int,
    tokens_per_step: int,
    learning_rate: float,
    mixed_precision: bool = False,
    seed: int = 0,
) -> None:
    """Train every weight in fp32 on the responses, and save the result in bf16.

    `mixed_precision` runs the products in bf16 where the hardware has them.
    """
    device = best_device()
    tokenizer = AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    rows = list(itertools.islice(packed_steps(pairs, tokenizer, tokens_per_step, seed), steps))
    out.parent.mkdir(parents=True, exist_ok=True)
    with naming_full_disk(out), tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            max_steps=steps,
            per_device_train_batch_size=1,
            learning_rate=learning_rate,
            weight_decay=0.0,
            warmup_steps=5,
            max_grad_norm=1.0,
            save_strategy="no",
            logging_strategy="no",
            dataloader_pin_memory=False,
            use_cpu=device.type == "cpu",
            bf16=mixed_precision and has_native_bfloat16(device),
            seed=seed,
        )
        Trainer(model, arguments, train_dataset=rows).train()
        model.config.use_cache = True
        finished = Path(scratch) / "model"
        model.to(torch.bfloat16).save_pretrained(finished)
        tokenizer.save_pretrained(finished)
        finished.rename(out)
