"""Train the adapters of task_scores.py: python benchmarks/train_adapters.py DATA EXPERTS"""

import argparse
from itertools import islice
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from pools import ADAPTERS, LARGE_BASE
from tqdm import tqdm
from train_pools import read_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from mediator_hf.demo.training import packed_steps
from mediator_hf.devices import best_device

RANK, LEARNING_RATE = 16, 4e-4
STEPS, WARM_UP_STEPS, TOKENS_PER_STEP = 80, 5, 512


def train(base: str, pairs: list[tuple[str, str]], out: Path, steps: int) -> None:
    """The base stays in bfloat16, and the adapter is trained in fp32 under autocast."""
    torch.manual_seed(0)
    device, tokenizer = best_device(), AutoTokenizer.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).to(device)
    config = LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = get_peft_model(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, WARM_UP_STEPS, steps)
    rows = islice(packed_steps(pairs, tokenizer, TOKENS_PER_STEP, seed=0), steps)
    for row in tqdm(rows, out.name, steps):
        inputs = {key: torch.tensor([values], device=device) for key, values in row.items()}
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(out)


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
