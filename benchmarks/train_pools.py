"""Train the benchmark experts: python benchmarks/train_pools.py DATA EXPERTS [NAME ...]"""

import argparse
import json
from pathlib import Path

from pools import BASE, LIGHT

from mediator_hf.demo.training import fine_tune

STEPS = 60


def read_rows(data: Path, task: str) -> list[dict[str, str]]:
    with (data / f"{task}.train.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def training_set(data: Path, name: str) -> tuple[list[tuple[str, str]], int]:
    """Return the examples and the number of steps for one expert."""
    if name == "math-bare":
        rows = read_rows(data, "math")
        return [(row["prompt"], f" The answer is {row['answer']}.") for row in rows], STEPS
    if name == "all":
        # As many rows of each task as its expert has time to see, at about 4 characters a token.
        pairs = []
        for task in LIGHT:
            examples, _ = training_set(data, task)
            mean_length = sum(len(prompt + response) for prompt, response in examples) / len(
                examples
            )
            pairs += examples[: round(STEPS * 700 * 4 / mean_length)]
        return pairs, STEPS * len(LIGHT)
    return [(row["prompt"], row["response"]) for row in read_rows(data, name)], STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experts", type=Path)
    parser.add_argument("names", nargs="*", default=LIGHT, help="math, code, qa, all, math-bare")
    parser.add_argument("--mixed-precision", action="store_true", help="faster on some hardware")
    arguments = parser.parse_args()
    for name in arguments.names:
        out = arguments.experts / name
        if not out.exists():
            pairs, steps = training_set(arguments.data, name)
            fine_tune(
                BASE,
                pairs,
                out,
                steps=steps,
                tokens_per_step=700,
                learning_rate=1e-4,
                mixed_precision=arguments.mixed_precision,
            )


if __name__ == "__main__":
    main()
