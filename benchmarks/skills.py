"""Score exact answers on the skills pool: python benchmarks/skills.py DATA EXPERTS WORK

EXPERTS keeps the 24 adapters and their marks under PEFT. WORK keeps the merge and its marks, so a
stopped run goes on where it was. Empty WORK when the package changes.

With --counts 2 4 8 16 24, it compares merging methods on pools of those sizes, and draws a plot.
Any --counts and --models can be run apart, and a last run with all of them only reads the results.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from kept_results import kept
from peft import PeftModel
from pools import BASE
from shared_starts import response_fits
from skills_by_count import MODELS, Pool, compare_counts, load
from tabulate import tabulate
from tqdm import tqdm
from train_adapters import PackedRow, answer_logits, train_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer

from mediator_hf import Route, inspect
from mediator_hf.devices import best_device, quick_float32
from mediator_hf.heap import allow_tuning
from mediator_hf.prompts import Sample, read_rows
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.routes import resolve_route
from mediator_hf.runtime.scoring import IGNORED_LABEL
from mediator_hf.scoring.scores import Score, difference
from mediator_hf.scoring.tasks import digest

Row = dict[str, str]

RANK, LEARNING_RATE, STEPS, ROWS_PER_STEP = 8, 2e-3, 24, 12
ROWS_PER_PASS = 16


def rows_by_expert(file: Path) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in read_rows(file):
        groups[row["expert"]].append(row)
    return groups


def answer_ids(row: Row, tokenizer: Any) -> list[int]:
    return [*tokenizer.encode(row["response"], add_special_tokens=False), tokenizer.eos_token_id]


def packed(rows: Sequence[Row], tokenizer: Any) -> PackedRow:
    """Lay the rows end to end, with labels on each answer and its end token."""
    joined: PackedRow = {"input_ids": [], "labels": [], "position_ids": []}
    for row in rows:
        question, answer = tokenizer.encode(row["prompt"]), answer_ids(row, tokenizer)
        joined["input_ids"] += question + answer
        joined["labels"] += [IGNORED_LABEL] * len(question) + answer
        joined["position_ids"] += range(len(question) + len(answer))
    return joined


class Skills:
    """This trains, merges and scores the pool. It loads a model only when a result is missing."""

    def __init__(self, data: Path, experts: Path, work: Path, base_name: str) -> None:
        self.data, self.experts = data, experts
        self.base_name, self.tokenizer = base_name, AutoTokenizer.from_pretrained(base_name)
        self.train, self.valid = self.rows("train"), self.rows("valid")
        self.order = random.Random(0).sample(sorted(self.train), len(self.train))
        self.pool = Pool(self, len(self.order), work)

    def rows(self, split: str) -> dict[str, list[Row]]:
        return rows_by_expert(self.data / f"skills.{split}.jsonl")

    def prompts(self, name: str) -> list[Row]:
        return [{"prompt": row["prompt"], "response": row["response"]} for row in self.train[name]]

    def samples(self, rows: Sequence[Row]) -> list[Sample]:
        tokenizer = self.tokenizer
        return [Sample(tokenizer.encode(row["prompt"]), answer_ids(row, tokenizer)) for row in rows]

    @cached_property
    def base(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.base_name, dtype=torch.float32)
        return model.to(best_device())

    @cached_property
    def merged(self) -> Path:
        return self.pool.routed("auto")

    @cached_property
    def model(self) -> Any:
        return load(self.merged)

    def train_adapters(self) -> None:
        for name, rows in self.train.items():
            if not (out := self.experts / name).exists():
                shuffled = cycle(random.Random(0).sample(rows, len(rows)))
                batches = (list(islice(shuffled, ROWS_PER_STEP)) for _ in range(STEPS))
                steps = [packed(batch, self.tokenizer) for batch in batches]
                train_adapter(self.base, steps, out, RANK, LEARNING_RATE)

    def exact(self, model: Any, rows: Sequence[Row]) -> list[bool]:
        """Return, for each row, whether greedy decoding writes its answer's tokens and then stops.

        That is so if each of those tokens is the likeliest after the ones before it, which one pass
        shows.
        """
        return [fit.is_exact for fit in response_fits(model, self.samples(rows))]

    @torch.no_grad()
    def exact_on_routes(self, model: Any, rows: Sequence[Row], route: Route) -> list[bool]:
        """Return the same for a routed model, with a route for each row."""
        marks = []
        for start in range(0, len(rows), ROWS_PER_PASS):
            numbers = range(start, min(start + ROWS_PER_PASS, len(rows)))
            batch = [rows[number] for number in numbers]
            tokens = packed(batch, self.tokenizer)
            logits, labels = answer_logits(model, tokens, route=route.select(numbers))
            lengths = [len(answer_ids(row, self.tokenizer)) for row in batch]
            marks += [bool(hits.all()) for hits in (logits.argmax(1) == labels).split(lengths)]
        return marks

    def kept_route_marks(
        self, merged: Path, model: Any, rows: Sequence[Row], route: Route
    ) -> list[bool]:
        """Return those marks. Each is kept under its row and route, beside the `merged` weights."""
        file = merged.with_name(f"{merged.name}-marks") / f"{digest(rows)}.json"
        known = kept(file, dict)
        tables = (route.select([n]).coefficients.round(decimals=4) for n in range(len(rows)))
        keys = [digest(n, table.tolist()) for n, table in enumerate(tables)]
        if missing := [n for n, key in enumerate(keys) if key not in known]:
            marks = self.exact_on_routes(model, [rows[n] for n in missing], route.select(missing))
            known |= zip((keys[n] for n in missing), marks, strict=True)
            file.write_text(json.dumps(known))
        return [known[key] for key in keys]

    def routes(self, model: Any, rows: Sequence[Row]) -> Route:
        return model.route_prompts([Prompt(sample.prompt) for sample in self.samples(rows)])

    def peft_marks(self, name: str, rows: Sequence[Row]) -> list[bool]:
        model = PeftModel.from_pretrained(self.base, self.experts / name)
        marks = self.exact(model, rows)
        model.unload()
        return marks

    def kept_peft_marks(self, name: str, split: str) -> list[bool]:
        file = self.experts / "marks" / f"{name}.{split}.json"
        return kept(file, lambda: self.peft_marks(name, self.rows(split)[name]))

    def merge_marks(self, name: str, rows: Sequence[Row]) -> dict[str, list[bool]]:
        """Return the marks of an expert's rows, forced and routed, and whether it led each."""
        forced = resolve_route(name, self.model.config, len(rows))
        route = self.routes(self.model, rows)
        return {
            "forced": self.kept_route_marks(self.merged, self.model, rows, forced),
            "routed": self.kept_route_marks(self.merged, self.model, rows, route),
            "right leader": [leader == name for leader in route.leaders],
        }


def as_score(marks: Sequence[bool]) -> Score:
    return Score(rows={str(n): (100.0 * mark, 1.0) for n, mark in enumerate(marks)}, is_share=True)


def print_results(marks: dict[str, dict[str, list[bool]]]) -> None:
    """Print the `marks`, which are by expert and then by column."""
    pooled = defaultdict(list)
    for columns in marks.values():
        for column, values in columns.items():
            pooled[column] += values
    table = [
        {"expert": name, "rows": len(columns["PEFT"])}
        | {column: 100 * fmean(values) for column, values in columns.items()}
        for name, columns in (marks | {"all": pooled}).items()
    ]
    print(tabulate(table, "keys", "github", floatfmt=".1f"), end="\n\n")
    for first, second in (("routed", "forced"), ("forced", "PEFT")):
        gap = difference([as_score(pooled[first])], [as_score(pooled[second])])
        print(f"{first} minus {second}, with its paired 95% interval: {gap:+.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("experts", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--train-only", action="store_true", help="train the adapters, and stop")
    parser.add_argument("--split", choices=("test", "valid"), default="test")
    parser.add_argument("--base", default=BASE)
    by_count = parser.add_argument_group("by the number of experts")
    by_count.add_argument("--counts", type=int, nargs="+", help="the sizes of the pools")
    by_count.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    by_count.add_argument("--finished", action="store_true", help="show only what WORK holds")
    by_count.add_argument("--rows", type=int, help="score only so many rows of each skill")
    arguments = parser.parse_args()
    work, split = arguments.work, arguments.split
    skills = Skills(arguments.data, arguments.experts, work, arguments.base)
    skills.train_adapters()
    if arguments.train_only:
        return
    if arguments.counts:
        compare_counts(skills, skills.rows(split), arguments)
        return
    marks = {}
    for name, rows in tqdm(skills.rows(split).items(), "Scoring"):
        file = f"{name}.{split}.json"
        alone = skills.kept_peft_marks(name, split)
        merged = kept(work / "skills-marks" / file, partial(skills.merge_marks, name, rows))
        marks[name] = {"PEFT": alone} | merged
    print_results(marks)
    print(f"The report's held-out rate of right leaders: {inspect(skills.merged).router.accuracy}")


if __name__ == "__main__":
    allow_tuning()
    with quick_float32():
        main()
