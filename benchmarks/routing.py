"""Score the router beside two plain classifiers: python benchmarks/routing.py DATA WORK [SET ...]

Merges and scores are kept in WORK. Empty it when the code changes.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from pools import CHAT, LIGHT
from routing_baselines import Classifier, sentence_embeddings, tf_idf
from routing_sets import Row, task_rows, user_turns
from tabulate import tabulate
from transformers import AutoModelForCausalLM

from mediator_hf import inspect, merge, refit, score_routes
from mediator_hf.prompts import read_rows

# These are the prompts for each expert. Each expert of the first three sets has 30 in all.
COUNTS = {"intents": (5, 30), "dialogues": (5, 30), "support": (5, 30), "tasks": (5, 30, None)}
# So few prompts vary much from one draw to the next.
DRAWS_OF_FIVE = 3
BASELINES = {"TF-IDF": tf_idf, "MiniLM classifier": sentence_embeddings}
MOST_PROMPTS = 500


class Bench:
    """A bench holds one set's rows, and keeps its merges and marks in `work`."""

    def __init__(self, data: Path, work: Path, name: str) -> None:
        self.work, self.name = work, name
        if name == "tasks":
            train, self.test = task_rows(data, LIGHT)
        else:
            files = (data / "routing" / f"{name}.{part}.jsonl" for part in ("train", "test"))
            train, self.test = (list(read_rows(file)) for file in files)
        self.train: dict[str, list[Row]] = defaultdict(list)
        for row in train:
            self.train[row["expert"]].append(row)
        work.mkdir(parents=True, exist_ok=True)
        self.test_file = work / f"{name}.test.jsonl"
        self.test_file.write_text("".join(json.dumps(row) + "\n" for row in self.test))

    def adapter(self, number: int) -> str:
        """Return the folder of a tiny random adapter, since only the router is under test."""
        folder = self.work / f"adapter-{number}"
        if not folder.exists():
            torch.manual_seed(number)
            config = LoraConfig(r=1, target_modules=["q_proj"], init_lora_weights=False)
            get_peft_model(AutoModelForCausalLM.from_pretrained(CHAT), config).save_pretrained(
                folder
            )
        return str(folder)

    def drawn(self, count: int | None, seed: int) -> dict[str, list[Row]]:
        sample = random.Random(seed).sample
        return {
            n: sample(rows, min(len(rows), count or MOST_PROMPTS)) for n, rows in self.train.items()
        }

    def marks(self, method: str, count: int | None, seed: int) -> list[bool]:
        """Return, for each test row, whether its leader is right."""
        path = self.work / f"{self.name}-{method}-{count}-{seed}.json"
        if not path.exists():
            drawn = self.drawn(count, seed)
            found = (
                self.classified(method, drawn)
                if method in BASELINES
                else self.routed(method, drawn)
            )
            path.write_text(json.dumps(found))
        return json.loads(path.read_text())

    def classified(self, method: str, drawn: dict[str, list[Row]]) -> list[bool]:
        rows = [row for group in drawn.values() for row in group]
        texts = [" ".join(user_turns(row)) for row in rows]
        classifier = Classifier(BASELINES[method], texts, [row["expert"] for row in rows])
        return [bool(classifier.leader(user_turns(row)) == row["expert"]) for row in self.test]

    def routed(self, method: str, drawn: dict[str, list[Row]]) -> list[bool]:
        prompts = {n: [{"messages": row["messages"]} for row in rows] for n, rows in drawn.items()}
        weights, out = self.work / self.name, self.work / "refitted"
        if not weights.exists():
            experts = {name: self.adapter(number) for number, name in enumerate(drawn)}
            merge(base=CHAT, experts=experts, out=weights)
        # Packing an encoder takes most of the time, so later draws refit the first one's router.
        first = self.work / f"{self.name}-{method.split()[-1]}"
        if first.exists():
            refit(first, prompts=prompts, replace=True, out=out, overwrite=True)
        else:
            router = "centre" if method == "--router centre" else None
            refit(weights, prompts=prompts, router=router, out=(out := first))
        report = inspect(out).router
        print(f"{self.name}, {method}: {report.bytes:,} bytes; held out {report.accuracy}")
        return [bool(row.right) for row in score_routes(out, self.test_file).rows]

    def table(self) -> Iterator[dict[str, Any]]:
        kinds = [row["kind"] for row in self.test]
        for count in COUNTS[self.name]:
            methods = ["default", *BASELINES]
            if count != 5:
                methods.append("--router centre")
            for method in methods:
                seeds = range(DRAWS_OF_FIVE if count == 5 else 1)
                draws = [self.marks(method, count, seed) for seed in seeds]
                by_kind = defaultdict(list)
                for kind, *marks in zip(kinds, *draws, strict=True):
                    by_kind[kind] += marks
                    by_kind["all"] += marks
                shares = {
                    kind: round(100 * mean(hits), 1) for kind, hits in sorted(by_kind.items())
                }
                yield {"prompts": count or "all", "method": method} | shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("sets", nargs="*", default=list(COUNTS), help=", ".join(COUNTS))
    arguments = parser.parse_args()
    for name in arguments.sets:
        rows = list(Bench(arguments.data, arguments.work, name).table())
        print(f"\n{name}\n\n{tabulate(rows, 'keys', 'github')}", flush=True)


if __name__ == "__main__":
    main()
