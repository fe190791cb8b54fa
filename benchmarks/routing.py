"""Score the router beside a plain classifier: python benchmarks/routing.py DATA WORK [SET ...]

Every finished step is kept in WORK, so a stopped run goes on where it was. When the router changes,
delete WORK/routers. The other folders there do not depend on it.
"""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from kept_results import kept
from pools import CHAT
from routing_baselines import Classifier, Embedder
from routing_sets import TEST_SETS, TRAINED_ON, VALIDATION_POOLS, Row, routing_set, user_turns
from tabulate import tabulate
from tiny_adapters import merge_weights, tiny_adapter

from mediator_hf import inspect, refit, score_routes

# A mark says whether a row's leader is `right`, and gives the router's `confidence` in it.
Mark = dict[str, Any]

SETS = (*TEST_SETS, *VALIDATION_POOLS)
# These sets are merged at a budget of 1, and the others at the default.
ROOMY_SETS = ("languages", "office", "many", *VALIDATION_POOLS)
# Each variant has a number of prompts for an expert, or None for all, and the options of `refit`.
VARIANTS = {"default": (None, {}), "five": (5, {}), "centre": (None, {"router": "centre"})}
SETS_WITH_VARIANTS = ("intents", "dialogues", "support", "tasks")
# The plain classifier gets at most this many prompts of an expert. Only `tasks` has more.
MOST_CLASSIFIER_PROMPTS = 500
# These are the lower ends of the bins of confidence.
BINS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def write_rows(file: Path, rows: Iterable[Row]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def routed(model: Path, **parts: list[Row]) -> dict[str, list[Mark]]:
    """Return the marks of each list of rows. The model is loaded once for all of them."""
    with tempfile.TemporaryDirectory() as folder:
        rows = (row for part in parts.values() for row in part)
        results = score_routes(model, write_rows(Path(folder) / "rows.jsonl", rows)).rows
    assert len(results) == sum(map(len, parts.values()))
    marks = ({"right": result.right, "confidence": result.confidence} for result in results)
    return {name: [next(marks) for _ in part] for name, part in parts.items()}


class Bench:
    """A bench holds one set's rows, and keeps its merges and marks in `work`."""

    def __init__(self, data: Path, work: Path, name: str) -> None:
        self.data, self.work, self.name = data, work, name
        self.rows, self.pool = routing_set(data, name), TRAINED_ON.get(name, name)
        self.train: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows.train:
            self.train[row["expert"]].append(row)

    def adapter(self, number: int) -> str:
        """Return the folder of a tiny random adapter, since only the router is under test."""
        return tiny_adapter(CHAT, self.work / "adapters" / str(number), seed=number)

    def drawn(self, count: int | None) -> dict[str, list[Row]]:
        """Return up to `count` train rows of each expert, or all of them."""
        sample = random.Random(0).sample
        return {
            name: sample(rows, count) if count and count < len(rows) else rows
            for name, rows in self.train.items()
        }

    def model(self, variant: str) -> Path:
        """Return the folder of a merge with this variant's router, which is fitted if need be."""
        out = self.work / "routers" / f"{self.pool}-{variant}"
        if not out.exists():
            weights = self.work / "weights" / self.pool
            experts = {name: self.adapter(number) for number, name in enumerate(self.train)}
            merge_weights(CHAT, experts, weights, budget=1 if self.pool in ROOMY_SETS else None)
            count, options = VARIANTS[variant]
            prompts = {
                name: [{"messages": row["messages"]} for row in rows]
                for name, rows in self.drawn(count).items()
            }
            refit(weights, prompts=prompts, out=out, **options)
        return out

    def router_marks(self, variant: str) -> dict[str, list[Mark]]:
        """Return the marks of the `test` rows, and of any `corrections` and `reworded` ones."""
        file = self.work / "routers" / f"{self.name}-{variant}.json"
        return kept(file, lambda: self._marks(self.model(variant)))

    def _marks(self, model: Path) -> dict[str, list[Mark]]:
        rows = self.rows
        return routed(model, test=rows.test, corrections=rows.corrections, reworded=rows.reworded)

    def classifier_marks(self, encoders: list[str], count: int | None) -> dict[str, Any]:
        """Return the `name` of the best plain classifier on `encoders`, and its `test` marks."""
        folders = [self.work / "classifiers" / source.replace("/", "--") for source in encoders]

        def classified() -> dict[str, Any]:
            drawn = self.drawn(count or MOST_CLASSIFIER_PROMPTS)
            rows = [row for group in drawn.values() for row in group]
            texts = [" ".join(user_turns(row)) for row in rows]
            labels = [row["expert"] for row in rows]
            classifier = Classifier(list(map(Embedder, encoders, folders)), texts, labels)
            leaders = classifier.leaders([user_turns(row) for row in self.rows.test])
            pairs = zip(leaders, self.rows.test, strict=True)
            marks = [{"right": leader == row["expert"]} for leader, row in pairs]
            return {"name": classifier.name, "test": marks}

        return kept(folders[-1] / f"{self.name}-{count or 'all'}.json", classified)

    def corrected_marks(self) -> dict[str, Any]:
        """Return the default router's marks after the corrections, and the time that those took."""
        out = self.work / "routers" / f"{self.name}-corrected"

        def corrected() -> dict[str, Any]:
            model, file = (
                self.model("default"),
                self.data / f"routing/{self.name}.corrections.jsonl",
            )
            if self.name in VALIDATION_POOLS:
                file = write_rows(out.with_suffix(".jsonl"), self.rows.corrections)
            start, cpu_start = time.perf_counter(), time.process_time()
            refit(model, corrections=file, out=out, overwrite=True)
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
            return self._marks(out) | {"seconds": seconds, "cpu_seconds": cpu_seconds}

        return kept(out.with_suffix(".json"), corrected)

    def by_kind(self, marks: Sequence[Mark]) -> dict[str, float]:
        """Return the percentage of right leaders among all the test rows, and in each kind."""
        hits = defaultdict(list)
        for row, mark in zip(self.rows.test, marks, strict=True):
            hits["all"].append(mark["right"])
            hits[row["kind"]].append(mark["right"])
        return {f"{kind} ({len(rights)})": 100 * fmean(rights) for kind, rights in hits.items()}


def print_table(rows: Iterable[dict[str, Any]]) -> None:
    print(f"\n{tabulate(list(rows), 'keys', 'github', floatfmt='.1f')}\n", flush=True)


def print_accuracy(bench: Bench, variants: Iterable[str]) -> None:
    table, reports = [], []
    for variant in variants:
        count, marks = VARIANTS[variant][0], bench.router_marks(variant)["test"]
        report = inspect(bench.model(variant)).router
        origin = report.encoder
        encoders = list(filter(None, (origin.source, origin.companion))) if origin else []
        prompts = {"prompts": count or "all"}
        method = "--router centre" if variant == "centre" else "default"
        table.append(prompts | {"method": method} | bench.by_kind(marks))
        # A companion helps a plain classifier in English, and hurts it in other languages.
        for used, words in zip(range(len(encoders)), ("", ", with the companion"), strict=False):
            plain = bench.classifier_marks(encoders[: used + 1], count)
            name = {"method": plain["name"] + words}
            table.append(prompts | name | bench.by_kind(plain["test"]))
        reports.append(
            f"{method}, {count or 'all'} prompts: reads with {encoders or 'the centre'}, takes "
            f"{report.bytes / 1e6:.1f} MB, and its report says: {report.three_rates}"
        )
    print(f"\n## {bench.name}")
    print_table(table)
    print(*reports, sep="\n", flush=True)


def print_corrections(bench: Bench) -> None:
    before, after = bench.router_marks("default"), bench.corrected_marks()
    table = []
    for part in ("corrections", "reworded", "test"):
        both = zip(before[part], after[part], strict=True)
        if pairs := [(old["right"], new["right"]) for old, new in both]:
            counts = {
                "rows": len(pairs),
                "right before": sum(old for old, _ in pairs),
                "right after": sum(new for _, new in pairs),
                "became right": pairs.count((False, True)),
                "became wrong": pairs.count((True, False)),
            }
            table.append({"part": part} | counts)
    print(f"\n## {bench.name}, corrected")
    print_table(table)
    print(f"The refit took {after['seconds']:.1f} s, and {after['cpu_seconds']:.1f} s of CPU time.")
    old, new = bench.by_kind(before["test"]), bench.by_kind(after["test"])
    print_table({"test rows": kind, "before": old[kind], "after": new[kind]} for kind in old)


def calibration_bins(marks: Sequence[Mark]) -> Iterator[dict[str, Any]]:
    """Yield each bin that has rows, with its mean confidence and its right leaders in percent."""
    bins = defaultdict(list)
    for mark in marks:
        bins[max(low for low in BINS if low <= mark["confidence"])].append(mark)
    for low, members in sorted(bins.items()):
        yield {
            "from": f"{low:.0%}",
            "rows": len(members),
            "confidence": 100 * fmean(mark["confidence"] for mark in members),
            "right": 100 * fmean(mark["right"] for mark in members),
        }


def expected_calibration_error(marks: Sequence[Mark]) -> float:
    """Return the mean gap in points between a bin's confidence and accuracy, weighted by rows."""
    bins = calibration_bins(marks)
    return sum(row["rows"] * abs(row["confidence"] - row["right"]) for row in bins) / len(marks)


def print_calibration(benches: Sequence[Bench]) -> None:
    marks = {bench.name: bench.router_marks("default")["test"] for bench in benches}
    if pooled := [mark for name in marks if name in TEST_SETS for mark in marks[name]]:
        marks = {"the test sets pooled": pooled} | marks
    print("\n## Calibration of the default routers\n")
    for name, rows in marks.items():
        print(f"{name}: expected calibration error {expected_calibration_error(rows):.1f} points")
        print_table(calibration_bins(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("sets", nargs="*", default=SETS, help=", ".join(SETS))
    parser.add_argument(
        "--variants",
        action="store_true",
        help=f"also try 5 prompts an expert, and --router centre: {', '.join(SETS_WITH_VARIANTS)}",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sets if name not in SETS]:
        parser.error(f"there is no set {unknown[0]}; choose from {', '.join(SETS)}")
    benches = [Bench(arguments.data, arguments.work, name) for name in arguments.sets]
    for bench in benches:
        has_variants = arguments.variants and bench.name in SETS_WITH_VARIANTS
        print_accuracy(bench, VARIANTS if has_variants else ["default"])
    print_calibration(benches)
    for bench in benches:
        if bench.rows.corrections:
            print_corrections(bench)


if __name__ == "__main__":
    main()
